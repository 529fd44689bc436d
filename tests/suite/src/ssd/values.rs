//! Tests of extreme step sizes and decays.

use anyhow::{Context, Error, Result};
use warpweld::{bf16, f16};
use warpweld_reference::{Storage, compare};

use super::call::checked;
use super::case::{Case, Sequence};
use super::support::{device, tolerance};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/huge_decays", huge_decays),
        Test::on_each_target("ssd/large_steps", large_steps),
        Test::on_each_target("ssd/forgetting", forgetting),
        Test::on_each_target("ssd/growth", growth),
        Test::on_each_target("ssd/negative_steps", negative_steps),
    ]
}

/// A case of one head whose step size is `dt` itself. It has no `D`, which could hide an error in
/// the state's part of `y`.
fn stepping(machine: Machine, tokens: usize, a: f32, dt: impl Fn(usize) -> f32) -> Case {
    let mut case = Case::new::<bf16>(machine.seed, [1, 64, 1, 64], &[tokens]);
    (case.layer.a, case.layer.dt_bias, case.layer.d, case.layer.softplus) =
        (vec![a], None, None, false);
    (case.tokens.dt, case.tokens.z) =
        ((0..tokens).map(|token| bf16::round_from(dt(token)).widen()).collect(), None);
    case
}

/// Checks each token's outputs separately against the reference.
fn every_row(case: &Case, y: &[f32]) -> Result<()> {
    let mut state: Vec<f64> = case.pool.iter().map(|&value| value.into()).collect();
    let expected = case.layer.recur(&case.tokens, 0..case.token_count(), 0, &mut state);
    let mut rows = y.chunks(64).zip(expected.chunks(64)).enumerate();
    rows.try_for_each(|(token, (y, expected))| {
        compare::near(&format!("token {token}"), y, expected, tolerance::<bf16>())
            .map_err(Error::msg)
    })
}

fn huge_decays(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let case = stepping(machine, 516, -1e7, |token| if token % 2 == 0 { 50.0 } else { 1e-7 });
    let mut results = checked::<bf16, f32>(&device, &case.select(&[Sequence::new(0..512, 0)]))?;
    for token in 512..516 {
        let step = Case {
            pool: results.pool,
            decodes: true,
            ..case.select(&[Sequence::new(token..token + 1, 0)])
        };
        let stepped = checked::<bf16, f32>(&device, &step)?;
        (results.pool, _) = (stepped.pool, results.y.extend(stepped.y));
    }
    case.check::<bf16, f32>(&results)
}

fn large_steps(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let steps: [fn(usize) -> f32; 3] =
        [|token| if token == 0 { 100.0 } else { 0.1 }, |_| 3.0, |_| 0.0];
    for (index, dt) in steps.into_iter().enumerate() {
        let case = stepping(machine, 200, -1.0, dt);
        every_row(&case, &checked::<bf16, f32>(&device, &case)?.y)
            .with_context(|| format!("steps {index}"))?;
    }
    Ok(())
}

/// With `A` = -inf a head forgets its state at every token, even where the step size is 0. With `A`
/// = -3e38 it forgets wherever the step size is not 0. Rows past the end of a chunk must not count
/// as tokens.
fn forgetting(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (a, decodes) in [f32::NEG_INFINITY, -3e38].into_iter().flat_map(|a| [(a, false), (a, true)])
    {
        let about = || format!("A = {a}, decodes: {decodes}");
        let mut case = Case { decodes, ..Case::new::<f16>(machine.seed, [1, 16, 1, 16], &[70]) };
        case.layer.a.fill(a);
        checked::<f16, f32>(&device, &case).with_context(about)?;

        let mut case = Case { decodes, ..stepping(machine, 70, a, |token| (token % 3) as f32) };
        // No trace of this huge state may remain after the first token that forgets.
        case.pool.fill(2f32.powi(110));
        case.tokens.dt[0] = 1.0;
        every_row(&case, &checked::<bf16, f32>(&device, &case).with_context(about)?.y)?;
    }
    Ok(())
}

/// No model has a positive `A`, but the recurrence is defined for it.
fn growth(machine: Machine) -> Result<()> {
    let case = stepping(machine, 150, 0.5, |_| 0.125);
    every_row(&case, &checked::<bf16, f32>(&device(machine)?, &case)?.y)
}

/// mamba_ssm's step has no limits, so without softplus its step size may be negative.
fn negative_steps(machine: Machine) -> Result<()> {
    let dt = |token| [0.5, -0.25][token % 2];
    let mut case = Case { decodes: true, ..stepping(machine, 8, -1.0, dt) };
    case.layer.limits = Some([f32::NEG_INFINITY, f32::INFINITY]);
    every_row(&case, &checked::<bf16, f32>(&device(machine)?, &case)?.y)
}
