//! Tests that states of 16 bits are stored without bias, and with the same bits in every run.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{Device, bf16, f16};
use warpweld_reference::{Storage, compare};

use super::call::{Call, checked, unchecked};
use super::case::{Case, Sequence};
use super::support::{State, device};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/rounding/keeps_decaying", keeps_decaying),
        Test::on_each_target("ssd/rounding/any_batch", |machine| {
            any_batch::<bf16>(machine)?;
            any_batch::<f16>(machine)
        }),
        Test::on_each_target("ssd/rounding/exact_values", |machine| {
            exact_values::<bf16>(machine)?;
            exact_values::<f16>(machine)
        }),
    ]
}

/// Makes `calls` calls of one token with `x` = 0, on a pool that is filled with `first`, and checks
/// how far the pool has decayed. With a `seed`, each call has another `B`.
fn decay<S: State>(
    device: &Device,
    decodes: bool,
    [first, dt]: [f32; 2],
    calls: usize,
    seed: Option<u64>,
) -> Result<()> {
    let dt = bf16::round_from(dt).widen();
    let case =
        Case { decodes, pool: vec![first; 256], ..Case::constant(1, -1.0, [0.0, dt, 1.0, 1.0]) };
    let (stream, mut call) = (device.stream()?, Call::<bf16, S>::new(device, &case)?);
    let mut rng = seed.map(fastrand::Rng::with_seed);
    for _ in 0..calls {
        if let Some(rng) = &mut rng {
            call.b.overwrite(&stream, &[(); 16].map(|()| bf16::round_from(rng.f32())))?;
        }
        call.launch(&stream)?;
    }
    let pool = call.results(&stream)?.pool;
    let lost = 1.0 - pool.iter().map(|&value| f64::from(value / first)).sum::<f64>() / 256.0;
    let expected = 1.0 - (-f64::from(dt) * calls as f64).exp();
    ensure!((lost / expected - 1.0).abs() < 0.15, "it lost {lost} of {first}, and not {expected}");
    Ok(())
}

/// Rounding to nearest would leave each of these pools as it was.
fn keeps_decaying(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for decodes in [true, false] {
        let (calls, seed) =
            (if decodes { 300 } else { machine.scale(40, 300) }, Some(machine.seed));
        let all = || {
            decay::<bf16>(&device, decodes, [1.0, 1e-3], calls, seed).context("bf16")?;
            decay::<bf16>(&device, decodes, [-1.5, 2e-4], calls, None)
                .context("constant inputs")?;
            decay::<f16>(&device, decodes, [1.0, 1e-4], calls, None).context("f16")?;
            decay::<f16>(&device, decodes, [2f32.powi(-18), 2e-3], calls, None).context("subnormal")
        };
        all().with_context(|| format!("decodes: {decodes}"))?;
    }
    // Most of these steps move no element at all, so only the inputs can change the dither.
    decay::<bf16>(&device, true, [1.0, 1e-5], 1500, Some(machine.seed)).context("tiny steps")
}

/// A sequence's stored state has the same bits in a batch, alone in another slot, and as a
/// checkpoint.
fn any_batch<S: State>(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (decodes, length) in [(false, 70), (true, 2)] {
        let case =
            Case { decodes, ..Case::new::<bf16>(machine.seed, [3, 24, 1, 40], &[5, length, 1]) };
        let (case, len) = (case.with_slots(5), 3 * 24 * 40);
        let mut moved = Sequence { write: 4, ..case.sequences[1].clone() };
        moved.checkpoints = vec![[length as i32, 3]];
        let batch = checked::<bf16, S>(&device, &case)?.pool;
        let alone = checked::<bf16, S>(&device, &case.select(&[moved]))?.pool;
        for slot in [3, 4] {
            compare::same_floats("the state", &alone[slot * len..][..len], &batch[len..][..len])
                .map_err(Error::msg)?;
        }
    }
    Ok(())
}

/// With no tokens, or with a step size of 0, the state is stored as it was.
fn exact_values<S: State>(machine: Machine) -> Result<()> {
    let (device, mut rng) = (device(machine)?, fastrand::Rng::with_seed(machine.seed));
    let mut pool = Vec::from_iter(
        (0..256).map(|_| S::with_bits(rng.u32(..0x7000) | rng.u32(..2) << 15).widen()),
    );
    pool[..4].copy_from_slice(&[
        f32::NAN,
        f32::INFINITY,
        f32::NEG_INFINITY,
        S::with_bits(1).widen(),
    ]);
    for (decodes, tokens) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let case = Case {
            decodes,
            pool: pool.clone(),
            ..Case::constant(tokens, -1.0, [1.0, 0.0, 1.0, 1.0])
        };
        let found = unchecked::<bf16, S>(&device, &case)?.pool;
        compare::all("the state", &found, &pool, |a, b| a == b || a.is_nan() && b.is_nan())
            .map_err(Error::msg)
            .with_context(|| format!("{tokens} tokens, decodes: {decodes}"))?;
    }
    Ok(())
}
