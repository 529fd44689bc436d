//! Compares each function with its formula in `f64`, and a GPU's bits with the simulator's.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{Activation, Element, Simulator, bf16, f16};
use warpweld_reference::activation::multiply;
use warpweld_reference::{Storage, compare};

use super::values::{Values, is_near};
use super::{ACTIVATIONS, CLAMPED};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("activation/every_bf16", every_input::<bf16>),
        Test::alone("activation/every_f16", every_input::<f16>),
        Test::alone("activation/f32", f32_inputs),
        Test::alone("activation/products", |machine| {
            products::<bf16>(machine)?;
            products::<f16>(machine)
        }),
    ]
}

fn every<T: Storage>() -> Vec<T> {
    (0..=u16::MAX).map(|bits| T::with_bits(bits.into())).collect()
}

/// Computes the values on the machine. On a GPU, it also checks that the simulator gives the same bits.
fn computed<T: Element + Storage>(machine: Machine, values: &Values<T>) -> Result<Vec<T>> {
    let found = values.computed(&machine.device(0)?)?;
    if !machine.simulated {
        let model = values.computed(&Simulator::new(machine.seed)?.device())?;
        compare::all("y", &found, &model, |a, b| a.bits() == b.bits())
            .map_err(Error::msg)
            .with_context(|| format!("{:?} against the simulator", values.activation))?;
    }
    Ok(found)
}

/// Checks that each result is within as many `units` in the last place as its gate allows.
fn check<T: Element + Storage>(
    machine: Machine,
    values: &Values<T>,
    units: impl Fn(f32) -> u32,
) -> Result<[Vec<T>; 2]> {
    let (found, expected) = (computed(machine, values)?, values.expected());
    for (i, (gate, up)) in values.gate.iter().zip(&values.up).enumerate() {
        let (found, expected) = (found[i], expected[i]);
        ensure!(
            is_near(found, expected, units(gate.widen())),
            "{:?} of {gate:?} and {up:?} is {found:?}, not {expected:?}",
            values.activation
        );
    }
    Ok([found, expected])
}

/// Each result is the correctly rounded one or its neighbour, and from -2.8 on hardly any is the neighbour.
fn every_input<T: Element + Storage>(machine: Machine) -> Result<()> {
    let gate = every::<T>();
    for activation in ACTIVATIONS {
        let values = Values { activation, gate: gate.clone(), up: vec![T::one(); gate.len()] };
        let [found, expected] = check(machine, &values, |_| 1)?;
        // Below 2^-13 the exact values of f16 are nearly ties, which `f32` cannot tell apart.
        let counts = |x: f32| x > -2.8 && x.abs() > 1e-4;
        let inexact = (0..gate.len())
            .filter(|&i| counts(gate[i].widen()) && !is_near(found[i], expected[i], 0))
            .count();
        let most = if T::epsilon().widen() > 1e-3 { 2 } else { 16 };
        ensure!(inexact <= most, "{activation:?} has {inexact} inexact results");
    }
    Ok(())
}

/// An exponential's relative error grows with its argument, which is itself rounded.
fn f32_inputs(machine: Machine) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(machine.seed);
    let mut gate = vec![0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN];
    gate.extend((0..4096).map(|_| f32::from_bits(rng.u32(..))));
    gate.extend([4.0, 16.0, 100.0].repeat(4096).iter().map(|end| end * (2.0 * rng.f32() - 1.0)));
    for activation in ACTIVATIONS {
        let values = Values { activation, gate: gate.clone(), up: vec![1.0; gate.len()] };
        let exponent = |x: f32| match activation {
            Activation::GeGluTanh | Activation::GeluTanh => 4.0 * (1.6 * x + 0.072 * x.powi(3)),
            Activation::GeGluErf | Activation::GeluErf => x * x,
            Activation::ClampedSwiGlu { alpha, .. } => 2.0 * alpha * x,
            _ => x / 16.0,
        };
        check(machine, &values, |x| 8 + exponent((-x).clamp(0.0, 100.0)).ceil() as u32)?;
    }
    Ok(())
}

/// Every gate meets a random up projection, and every up projection a random gate.
fn products<T: Element + Storage>(machine: Machine) -> Result<()> {
    let (gate, mut up) = (every::<T>(), every::<T>());
    fastrand::Rng::with_seed(machine.seed).shuffle(&mut up);
    let with = |activation, up: &[T]| Values { activation, gate: gate.clone(), up: up.into() };
    let silu = with(Activation::SwiGlu, &vec![T::one(); up.len()]).computed(&machine.device(0)?)?;
    let found = computed(machine, &with(Activation::SwiGlu, &up))?;
    compare::same_floats("y", &found, &multiply(&silu, &up)).map_err(Error::msg)?;
    for clamped in [CLAMPED, Activation::ClampedSwiGlu { alpha: 0.9, limit: 2.71 }] {
        check(machine, &with(clamped, &up), |_| 1)?;
    }
    Ok(())
}
