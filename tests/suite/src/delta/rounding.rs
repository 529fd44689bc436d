//! Tests how states of 16 and 8 bits are rounded.

use anyhow::{Context, Result, ensure};
use warpweld::{DType, StateLayout};

use super::call::{Call, Case, LAYOUTS, Setup, case, case_of, each_kernel, ungated};
use crate::decode::pool::same;
use crate::harness::{Machine, Test};
use crate::ssd::case::Sequence;
use crate::ssd::operands::Speculation;
use crate::ssd::support::device;

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("delta/rounding/keeps_decaying", keeps_decaying),
        Test::alone("delta/rounding/follows_the_inputs", follows_the_inputs),
        Test::on_each_target("delta/rounding/speculation", speculation),
        Test::on_each_target("delta/rounding/codes_in_both_layouts", codes_in_both_layouts),
        Test::alone("delta/rounding/nan", nan),
    ]
}

/// Rounding to nearest would leave each of these pools of ones as it was.
fn keeps_decaying(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (decodes, states, layout, g, calls) in [
        (true, DType::Bf16, StateLayout::VByK, -1e-3, 300),
        (true, DType::F16, StateLayout::KByV, -1e-4, 100),
        (false, DType::Bf16, StateLayout::KByV, -1e-3, machine.scale(20, 300)),
    ] {
        let mut case = Case { decodes, ..case_of::<f32>(machine.seed, ungated(64, 16), &[1]) };
        (case.tokens.g[0], case.tokens.beta[0]) = (g, 0.0);
        case.pool.fill(1.0);
        let setup = Setup { layout, ..Setup::new(case, DType::Bf16, states) };
        let (stream, mut call) = (device.stream()?, Call::new(&device, &setup)?);
        (0..calls).try_for_each(|_| call.launch(&stream))?;
        let pool = call.results(&stream)?.pool;
        let lost = 1.0 - pool.iter().map(|&it| f64::from(it)).sum::<f64>() / pool.len() as f64;
        let expected = 1.0 - (f64::from(g) * f64::from(calls)).exp();
        ensure!(
            (lost / expected - 1.0).abs() < 0.15,
            "{}: it lost {lost}, and not {expected}",
            setup.about()
        );
    }
    Ok(())
}

/// The dither depends on the token too. Otherwise a state that one step leaves unchanged would never change.
fn follows_the_inputs(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let mut case = Case { decodes: true, ..case_of::<f32>(machine.seed, ungated(64, 16), &[1, 1]) };
    (case.tokens.g, case.tokens.beta) = (vec![-0.01; 2], vec![0.0; 2]);
    case.pool = case.pool[..case.state_len()].repeat(2);
    for states in [DType::Bf16, DType::F16] {
        let pool = Setup::new(case.clone(), DType::Bf16, states).checked(&device)?.pool;
        ensure!(
            pool[..pool.len() / 2] != pool[pool.len() / 2..],
            "{states} had the same dither twice"
        );
    }
    Ok(())
}

/// In `f32` and in 8 bits, speculation gives the bits of decoding one token in each call.
fn speculation(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let case =
        Case { decodes: true, ..case::<f32>(machine.seed, [1, 2, 80, 24], &[3]) }.with_slots(3);
    let (len, row) = (case.state_len(), 2 * 24);
    for setup in &each_kernel(&case)[1..] {
        let table = Speculation { table: vec![vec![0, 1, 2]], accepted: vec![2] };
        let together = setup.clone().speculating(table).checked(&device)?;
        let (stream, mut pool) = (device.stream()?, Call::new(&device, setup)?.pool);
        for token in 0..3 {
            let step = setup.with(case.select(&[Sequence::new(token..token + 1, 1)]));
            let mut call = Call::new(&device, &step)?;
            call.pool = pool;
            call.launch(&stream)?;
            let alone = call.results(&stream)?;
            same(&setup.about(), &alone.y, &together.y[token * row..][..row])?;
            same(&setup.about(), &alone.pool[len..][..len], &together.pool[token * len..][..len])?;
            pool = call.pool;
        }
    }
    Ok(())
}

/// A state of 8 bits has the same codes and scales in both layouts.
fn codes_in_both_layouts(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (decodes, states, sizes) in [
        (true, DType::I8, [1, 2, 144, 40]),
        (true, DType::E4m3, [1, 1, 16, 8]),
        (false, DType::I8, [1, 1, 16, 72]),
        (false, DType::E4m3, [1, 2, 144, 8]),
    ] {
        let case = Case { decodes, ..case::<f32>(machine.seed, sizes, &[3]) };
        let [first, second] =
            LAYOUTS.map(|layout| Setup { layout, ..Setup::new(case.clone(), DType::Bf16, states) });
        second.checked(&device)?.same_as(&first.run(&device)?).with_context(|| second.about())?;
    }
    Ok(())
}

/// A channel whose value was NaN is stored as NaN in every type, and no other channel is.
fn nan(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for decodes in [false, true] {
        let mut case = Case { decodes, ..case::<f32>(machine.seed, [1, 1, 128, 16], &[2]) };
        case.tokens.v[5] = f32::from_bits(u32::MAX >> 1);
        let [first, others @ ..] = each_kernel(&case);
        let transposed = Setup { layout: StateLayout::KByV, ..first.clone() };
        for setup in [first, transposed].into_iter().chain(others) {
            let pool = setup.run(&device)?.pool;
            ensure!(
                pool.iter().enumerate().all(|(at, it)| it.is_nan() == (at / 128 == 5)),
                "{}",
                setup.about()
            );
        }
    }
    Ok(())
}
