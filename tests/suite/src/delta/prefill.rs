//! Tests what only the prefill on tensor cores has: its ring of stages, its chunks, its segments and its scratch.

use anyhow::{Context, Result, ensure};
use warpweld::{DType, StateLayout, bf16, internals};
use warpweld_reference::delta::Tokens;

use super::call::{Case, Setup, case, case_of, ungated};
use crate::decode::pool::same;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test, refused};
use crate::ssd::case::Sequence;
use crate::ssd::support::device;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("delta/prefill/models", models),
        Test::on_each_target("delta/prefill/schedules", schedules),
        Test::on_each_target("delta/prefill/pieces", pieces),
        Test::on_each_target("delta/prefill/one_bad_channel", one_bad_channel),
        Test::on_each_target("delta/prefill/ring", ring),
        Test::alone("delta/prefill/repeated_keys", repeated_keys),
        Test::alone("delta/prefill/methods", methods),
        Test::alone("delta/prefill/faded_update", faded_update),
        Test::alone("delta/prefill/segments", segments),
        Test::alone("delta/prefill/scratch", scratch),
    ]
}

/// The heads of Qwen3-Next and OLMo Hybrid, and the largest.
fn models(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let layers = machine.scale(
        [([1, 2, 128, 128], 70), ([1, 1, 96, 192], 70), ([1, 1, 256, 64], 130)],
        [([16, 32, 128, 128], 700), ([30, 30, 96, 192], 400), ([2, 6, 256, 256], 500)],
    );
    for (sizes, length) in layers {
        for (dtype, layout) in [(DType::Bf16, StateLayout::VByK), (DType::F16, StateLayout::KByV)] {
            let case = case::<f32>(
                machine.seed,
                sizes,
                &machine.scale(vec![length], vec![3, length, 129]),
            );
            let setup = Setup { layout, ..Setup::new(case, dtype, DType::F32) };
            setup.checked(&device).with_context(|| format!("{sizes:?}: {}", setup.about()))?;
        }
    }
    Ok(())
}

/// A small device has one stage, and shares CTAs among heads and tiles. Misaligned rows cannot use TMA.
fn schedules(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let setup =
        Setup::new(case::<f32>(machine.seed, [1, 2, 72, 72], &[70]), DType::Bf16, DType::Bf16);
    let usual = setup.checked(&device)?;
    usual.same_as(&setup.run(&internals::tiny(&device))?).context("a small device")?;
    let skew = Misalignment { shift: 1, padding: 3 };
    usual
        .same_as(&setup.with(Case { skew, ..setup.case.clone() }).run(&device)?)
        .context("misaligned")?;
    // Even such a device has room for a chunk of the longest keys.
    let longest = setup.with(case::<f32>(machine.seed, [1, 1, 256, 8], &[3]));
    longest.checked(&internals::tiny(&device)).map(drop)
}

/// The long sequence goes around the ring of stages. Alone its CTAs have one consumer, and in a batch that fills
/// the device two.
fn ring(machine: Machine) -> Result<()> {
    const LENGTH: usize = 5 * 64 + 9;
    let device = device(machine)?;
    let mut lengths = vec![0; device.info().multiprocessors as usize / 2 + 1];
    lengths[0] = LENGTH;
    let case = case::<f32>(machine.seed, [1, 1, 72, 72], &lengths);
    let setup = Setup::new(case.clone(), DType::Bf16, DType::Bf16);
    let (batch, alone) =
        (setup.checked(&device)?, setup.with(case.select(&case.sequences[..1])).run(&device)?);
    alone.same_as(&batch)
}

/// No token erases an error that lies outside the span of the keys, so such errors would add up.
fn repeated_keys(machine: Machine) -> Result<()> {
    const KEYS: usize = 64;
    let device = device(machine)?;
    for distinct in machine.scale(vec![1], vec![1, 8]) {
        let mut case =
            case_of::<f32>(machine.seed, ungated(KEYS, 16), &[machine.scale(3072, 16384)]);
        let Tokens { q, k, g, .. } = &mut case.tokens;
        for at in distinct * KEYS..k.len() {
            (q[at], k[at]) = (k[at], k[at % (distinct * KEYS)]);
        }
        g.fill(0.0);
        case.sequences[0].resumed = false;
        Setup::new(case, DType::Bf16, DType::F32)
            .checked(&device)
            .with_context(|| format!("{distinct} keys"))?;
    }
    Ok(())
}

/// Chunks of one term, of two, and of single tokens follow each other, over more chunks than the producer looks ahead.
fn methods(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let ([keys, values], length) = machine.scale(([64, 8], 35 * 64), ([128, 128], 80 * 64));
    let mut case = case_of::<f32>(machine.seed, ungated(keys, values), &[length]);
    let Tokens { k, g, beta, .. } = &mut case.tokens;
    g.fill(-1e-4);
    for chunk in (0..length / 64).filter(|chunk| chunk % 3 == 0) {
        let first = 64 * chunk;
        for token in first + 1..first + 64 {
            k.copy_within(first * keys..(first + 1) * keys, token * keys);
        }
        beta[first..first + 64].fill(if chunk % 5 == 0 { 2.0 } else { 1.0 });
    }
    for split in machine.scale(vec![false], vec![false, true]) {
        Setup { split, ..Setup::new(case.clone(), DType::Bf16, DType::F32) }.checked(&device)?;
    }
    Ok(())
}

/// Checkpoints divide a chunk, but the chunks after it keep their places. So a prompt that is cut at a multiple
/// of 64 has the bits of one call.
fn pieces(machine: Machine) -> Result<()> {
    const CUT: usize = 128;
    let device = device(machine)?;
    let mut case = case::<f32>(machine.seed, [1, 1, 64, 16], &[150]).with_slots(7);
    case.sequences[0].checkpoints =
        vec![[41, 1], [0, 2], [40, 3], [7, 4], [40, 5], [CUT as i32, 6]];
    let whole = Setup::new(case.clone(), DType::Bf16, DType::F32);
    let expected = whole.checked(&device)?;
    let (mut y, mut pool) = (Vec::new(), case.pool.clone());
    for piece in
        [Sequence { tokens: 0..CUT, ..case.sequences[0].clone() }, Sequence::new(CUT..150, 0)]
    {
        let found = whole.with(Case { pool, ..case.select(&[piece]) }).run(&device)?;
        y.extend(found.y);
        pool = found.pool;
    }
    same("the outputs", &y, &expected.y)?;
    same("the states", &pool, &expected.pool)
}

/// In f16, the last state keeps an update that has decayed far below that type's range.
fn faded_update(machine: Machine) -> Result<()> {
    let mut case = case_of::<f32>(machine.seed, ungated(16, 16), &[64]);
    case.tokens.g.fill(-0.4);
    case.tokens.beta[1..].fill(0.0);
    case.sequences[0].resumed = false;
    Setup::new(case, DType::F16, DType::F32).checked(&device(machine)?).map(drop)
}

/// An infinite value spoils its own channel from its token on, and nothing else.
fn one_bad_channel(machine: Machine) -> Result<()> {
    const SIZE: usize = 16;
    let (device, [token, channel]) = (device(machine)?, [21, 9]);
    let good = case_of::<f32>(machine.seed, ungated(SIZE, SIZE), &[70]);
    for dtype in [DType::Bf16, DType::F16] {
        let mut setup = Setup::new(good.clone(), dtype, DType::F32);
        let mut expected = setup.checked(&device)?;
        expected.y[token * SIZE + channel..].iter_mut().step_by(SIZE).for_each(|it| *it = f32::NAN);
        expected.pool[channel * SIZE..][..SIZE].fill(f32::NAN);
        setup.case.tokens.v[token * SIZE + channel] = f32::INFINITY;
        setup.run(&device)?.same_as(&expected).with_context(|| setup.about())?;
    }
    Ok(())
}

/// The heads hardly forget, so each segment depends on all those before it. The long sequence overwrites the slot
/// that it resumes from, and has checkpoints within a segment and between two.
fn segments(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let layers = machine.scale(
        vec![([1, 1, 16, 8], vec![3, 4100], DType::Bf16)],
        vec![
            ([4, 8, 128, 128], vec![3, 8300, 5200], DType::Bf16),
            ([1, 2, 96, 192], vec![4096, 5200], DType::F16),
            ([1, 1, 256, 72], vec![70, 4100], DType::Bf16),
        ],
    );
    for (sizes, lengths, dtype) in layers {
        let mut case = case::<f32>(machine.seed, sizes, &lengths).with_slots(5);
        (case.layer.a_log, case.layer.beta_scale) = (Some(vec![-7.0; sizes[1]]), Some(0.01));
        case.sequences[1].checkpoints = vec![[1024, 3], [2100, 4]];
        let setup = Setup { layout: StateLayout::KByV, ..Setup::new(case, dtype, DType::F32) };
        let split = setup.checked(&device).with_context(|| format!("{sizes:?}"))?;
        let whole = Setup { split: false, ..setup }.checked(&device)?;
        ensure!(whole.y != split.y, "{sizes:?} was not split");
    }
    Ok(())
}

fn scratch(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let (x, mut o) = (device.zeros::<bf16>(8)?, device.zeros::<bf16>(8)?);
    let (x, gate) = (x.view([1, 1, 8])?, x.view([1, 8])?.narrow(1, 0..1)?);
    let needed = device.delta_rule_scratch_bytes(1, 1, [1, 8, 8])?;
    let mut scratch = device.zeros::<u8>(needed - 1)?;
    let call = device
        .delta_rule(x, x, x, gate, gate, o.view_mut([1, 1, 8])?)
        .scratch(scratch.view_mut([needed - 1])?);
    refused(
        call.launch(&device.stream()?),
        &["scratch", &needed.to_string(), "delta_rule_scratch_bytes"],
    )
}
