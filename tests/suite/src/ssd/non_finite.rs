//! Tests that a NaN or an infinity reaches exactly the outputs that it reaches in the recurrence.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{Device, bf16, f16};
use warpweld_reference::compare;

use super::call::unchecked;
use super::case::Case;
use super::support::{Half, device, tolerance};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/non_finite/each_input", |machine| {
            each_input::<bf16>(machine)?;
            each_input::<f16>(machine)
        }),
        Test::on_each_target("ssd/non_finite/staggered", staggered),
    ]
}

/// Checks that the same elements are finite in both, and that those elements are near each other.
pub fn agree<T: Half>(name: &str, found: &[f32], expected: &[f64]) -> Result<()> {
    compare::all(name, found, expected, |a, b| a.is_finite() == b.is_finite())
        .map_err(Error::msg)?;
    let (found, expected): (Vec<f32>, Vec<f64>) =
        found.iter().zip(expected).filter(|(it, _)| it.is_finite()).unzip();
    compare::near(name, &found, &expected, tolerance::<T>()).map_err(Error::msg)
}

fn check<T: Half>(device: &Device, case: &Case) -> Result<()> {
    let (found, (y, state)) = (unchecked::<T, f32>(device, case)?, case.expected(0));
    ensure!(y.iter().any(|y| y.is_finite()) && !y.iter().all(|y| y.is_finite()));
    agree::<T>("y", &found.y, &y)?;
    agree::<T>("the last state", &found.pool, &state)
}

fn each_input<T: Half>(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (input, name) in ["x", "dt", "B", "C", "z"].into_iter().enumerate() {
        for (value, token, decodes) in
            [(f32::NAN, 40, false), (f32::INFINITY, 75, false), (f32::NAN, 3, true)]
        {
            let length = if decodes { 6 } else { 140 };
            let mut case =
                Case { decodes, ..Case::new::<T>(machine.seed, [1, 16, 1, 16], &[length]) };
            let it = &mut case.tokens;
            let all = [&mut it.x, &mut it.dt, &mut it.b, &mut it.c]
                .into_iter()
                .chain(&mut it.z)
                .nth(input);
            let all = all.context("no such input")?;
            let each = all.len() / length;
            all[token * each + each / 3] = value;
            check::<T>(&device, &case)
                .with_context(|| format!("{value} in {name} of token {token}"))?;
        }
    }
    Ok(())
}

/// Each channel of `x` stops being finite at a different token. One of the sequences is long enough
/// to be split.
fn staggered(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (channels, state_size, length, first) in
        [(80, 128, 150, 30), (64, 256, 70, 1), (8, 8, 2100, 1020)]
    {
        let mut case = Case::new::<f16>(machine.seed, [1, channels, 1, state_size], &[length]);
        for channel in (0..channels).filter(|channel| channel % 7 != 6) {
            let value = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][channel % 3];
            for token in [first + channel, first + channel + 5] {
                case.tokens.x[token * channels + channel] = value;
            }
        }
        check::<f16>(&device, &case).with_context(|| format!("f16, N = {state_size}"))?;
        let it = &mut case.tokens;
        for all in [&mut it.x, &mut it.dt, &mut it.b, &mut it.c].into_iter().chain(&mut it.z) {
            all.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        }
        check::<bf16>(&device, &case).with_context(|| format!("bf16, N = {state_size}"))?;
    }
    Ok(())
}
