//! Tests scans whose inputs and results fit in f16, although the intermediate products do not.

use anyhow::{Context, Error, Result};
use warpweld::{Device, f16};
use warpweld_reference::{Storage, compare};

use super::call::checked;
use super::case::Case;
use super::support::{device, tolerance};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/range/constant", constant),
        Test::on_each_target("ssd/range/scaled", scaled),
        Test::on_each_target("ssd/range/uneven", uneven),
    ]
}

fn constant(machine: Machine) -> Result<()> {
    let (device, two) = (device(machine)?, |exponent| 2f32.powi(exponent));
    let cases = [
        Case::constant(256, -1.0, [two(-12), two(-13), 16.0, 16.0]),
        Case::constant(200, -1e-4, [30.0, 1.0, 30.0, two(-7)]),
        Case::constant(2100, -1e-4, [30.0, 1.0, 30.0, two(-11)]),
        Case { pool: vec![1e9; 256], ..Case::constant(70, -0.01, [0.0, 1.0, 1.0, two(-20)]) },
        Case { pool: vec![1e-9; 256], ..Case::constant(70, -0.01, [0.0, 1.0, 1.0, two(15)]) },
    ];
    for (index, case) in cases.iter().enumerate() {
        checked::<f16, f32>(&device, case).with_context(|| format!("case {index}"))?;
    }
    Ok(())
}

/// Multiplies each value by two to the power of `exponent(its index)`.
fn scale(values: &mut [f32], exponent: impl Fn(usize) -> i32) {
    for (index, value) in values.iter_mut().enumerate() {
        *value = f16::round_from(*value * 2f32.powi(exponent(index))).widen();
    }
}

/// Random tokens with no `D` or `z`, whose step size is `dt` itself.
fn bare(machine: Machine, state_size: usize, tokens: usize) -> Case {
    let mut case = Case::new::<f16>(machine.seed, [1, 16, 1, state_size], &[tokens]);
    (case.layer.dt_bias, case.layer.d, case.layer.softplus) = (None, None, false);
    (case.layer.a, case.tokens.z) = (vec![-0.2], None);
    case.tokens.dt.iter_mut().for_each(|dt| *dt = f16::round_from(dt.abs() / 8.0).widen());
    case
}

/// Moves powers of two among `x`, `dt`, `B` and `C`, so that each operand in turn is huge and tiny.
fn scaled(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let exponents = [
        [-14, -12, 13, 13],
        [14, 14, -14, -14],
        [-14, 14, 13, -13],
        [14, -12, -6, -2],
        [-14, 8, 5, 9],
        [14, 0, 13, -20],
    ];
    for (index, [x, dt, b, c]) in exponents.into_iter().enumerate() {
        let mut case = bare(machine, [16, 128, 256][index % 3], 140);
        let tokens = &mut case.tokens;
        for (values, by) in
            [(&mut tokens.x, x), (&mut tokens.dt, dt), (&mut tokens.b, b), (&mut tokens.c, c)]
        {
            scale(values, |_| by);
        }
        case.layer.a[0] *= 2f32.powi(-dt);
        case.pool.iter_mut().for_each(|value| *value *= 2f32.powi(x + dt + b));
        case.sequences[0].checkpoints = vec![[75, 1]];
        case.pool.extend_from_within(..);
        checked::<f16, f32>(&device, &case).with_context(|| format!("{:?}", exponents[index]))?;
    }
    Ok(())
}

/// Divides `y` into `parts`, and checks each separately against the reference. `part` maps a token
/// and a channel to their part.
fn each_part(
    device: &Device,
    case: &Case,
    parts: usize,
    part: fn(usize, usize) -> usize,
) -> Result<()> {
    let (found, (expected, _)) = (checked::<f16, f32>(device, case)?.y, case.expected(0));
    (0..parts).try_for_each(|wanted| {
        let own = (0..found.len()).filter(|at| part(at / 16, at % 16) == wanted);
        let (found, expected): (Vec<_>, Vec<_>) = own.map(|at| (found[at], expected[at])).unzip();
        compare::near(&format!("part {wanted}"), &found, &expected, tolerance::<f16>())
            .map_err(Error::msg)
    })
}

/// A large channel or token must not cost a small one its precision.
fn uneven(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let mut case = bare(machine, 64, 200);
    case.pool.fill(0.0);
    scale(&mut case.tokens.dt, |_| -12);
    scale(&mut case.tokens.b, |_| 10);

    let mut channels = case.clone();
    scale(&mut channels.tokens.x, |at| if at % 2 == 0 { -12 } else { 11 });
    each_part(&device, &channels, 16, |_, channel| channel).context("channels")?;

    // The step size grows by 2^24 in the middle of a chunk.
    scale(&mut case.tokens.dt, |token| if token < 100 { 0 } else { 24 });
    scale(&mut case.tokens.c, |_| -10);
    case.layer.a[0] = -1e-3;
    each_part(&device, &case, 20, |token, _| token / 10).context("tokens")
}
