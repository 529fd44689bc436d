//! Tests random shapes, types and tables, and that a sequence's bits do not depend on its batch.

use anyhow::{Context, Result};
use warpweld::DType;
use warpweld_reference::sample;

use super::call::{Case, LAYOUTS, Setup, case, case_of, each_kernel};
use crate::decode::pool::same;
use crate::harness::{Machine, Test};
use crate::ssd::case::Sequence;
use crate::ssd::operands::{FLOATS, STATES, Speculation, code, random_sequences};
use crate::ssd::shapes::random_skew;
use crate::ssd::support::device;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("delta/batches/prefills", |machine| {
            random_calls(machine, false, false)
        }),
        Test::on_each_target("delta/batches/steps", |machine| random_calls(machine, true, false)),
        Test::alone("delta/batches/speculation", |machine| random_calls(machine, true, true)),
        Test::on_each_target("delta/batches/qwen_steps", qwen_steps),
        Test::alone("delta/batches/any_batch", any_batch),
    ]
}

fn random_calls(machine: Machine, decodes: bool, speculates: bool) -> Result<()> {
    let device = device(machine)?;
    // Fifteen rounds have every pair of types, and thirty have them in both layouts.
    for round in 0..machine.scale(if decodes { 30 } else { 15 }, 30) {
        let seed = machine.seed * 1000 + 100 * u64::from(speculates) + round as u64;
        let (rng, states) = (&mut fastrand::Rng::with_seed(seed), STATES[round % 5]);
        let has_codes = code(states).is_some();
        let key_heads = rng.usize(1..3);
        let key_size = [16, 64, 96, 128, 144, 256][rng.usize(..6)]
            - 8 * usize::from(!has_codes && rng.u8(..3) == 0);
        let sizes =
            [key_heads, key_heads * rng.usize(1..3), key_size, [8, 24, 48, 72][rng.usize(..4)]];
        let longest = if decodes {
            4
        } else if FLOATS[round % 3] == DType::F32 {
            12
        } else {
            80
        };
        let lengths = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..=longest)));
        let (sequences, slots) = random_sequences(rng, &lengths);
        // Some tokens lie after the last offset.
        let rows = [lengths.iter().sum::<usize>() + rng.usize(..3)];
        let case = case_of::<f32>(seed, random_layer(rng, sizes), &rows);
        let case =
            Case { sequences, skew: random_skew(rng), decodes, ..case }.with_slots(slots + 1);
        let mut setup = Setup {
            gates: [(); 4].map(|()| FLOATS[rng.usize(..3)]),
            layout: LAYOUTS[round % 2],
            null_slot: [None, Some(0), Some(-1)][rng.usize(..3)],
            ..Setup::new(case, FLOATS[round % 3], states)
        };
        if speculates {
            setup = setup.speculating(Speculation::random(rng, &lengths, slots));
        }
        setup.case = setup.case.poison();
        let about = || {
            format!(
                "seed {seed}: {}, {:?}, {:?}",
                setup.about(),
                setup.case.layer,
                setup.case.sequences
            )
        };
        setup.checked(&device).with_context(about)?;
    }
    Ok(())
}

fn random_layer(rng: &mut fastrand::Rng, sizes: [usize; 4]) -> warpweld_reference::delta::Layer {
    let mut layer = sample::delta_layer(rng.u64(..), sizes);
    layer.a_log = layer.a_log.filter(|_| rng.u8(..3) > 0);
    layer.dt_bias = layer.dt_bias.filter(|_| layer.a_log.is_some() && rng.u8(..4) > 0);
    (layer.beta_sigmoid, layer.l2_norm) = (rng.bool(), rng.u8(..3) > 0);
    (layer.beta_scale, layer.scale) = (rng.bool().then_some(2.0), rng.bool().then_some(0.3));
    layer
}

/// Heads of 128 channels have kernels of their own, which give the bits of the general ones.
fn qwen_steps(machine: Machine) -> Result<()> {
    let (device, rows) = (device(machine)?, machine.scale(3, 10));
    let mut case = case::<f32>(
        machine.seed,
        machine.scale([1, 2, 128, 128], [4, 8, 128, 128]),
        &vec![1; rows],
    );
    // The slots run backwards, so the last row has the null slot. The first starts from zeros.
    for (row, it) in case.sequences.iter_mut().enumerate() {
        let slot = if row + 1 < rows { (rows - 1 - row) as i32 } else { -1 };
        *it = Sequence { resumed: row > 0, ..Sequence::new(row..row + 1, slot) };
    }
    let case = Case { decodes: true, ..case }.poison();
    let (activations, gates) = (DType::Bf16, [DType::Bf16, DType::Bf16, DType::F32, DType::Bf16]);
    for (layout, states) in LAYOUTS.into_iter().flat_map(|it| [(it, DType::F32), (it, DType::Bf16)])
    {
        let general = Setup {
            layout,
            gates,
            null_slot: Some(0),
            ..Setup::new(case.clone(), activations, states)
        };
        let usual = Setup { is_rectangular: true, ..general.clone() };
        let found = usual.checked(&device).with_context(|| usual.about())?;
        found.same_as(&general.run(&device)?).with_context(|| usual.about())?;
    }
    Ok(())
}

/// A sequence has the same bits in a batch and alone in another slot, and its last state those of a checkpoint.
fn any_batch(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (decodes, length) in [(false, 70), (true, 2)] {
        let case = Case { decodes, ..case::<f32>(machine.seed, [1, 1, 80, 40], &[5, length, 1]) }
            .with_slots(5);
        let moved = Sequence {
            write: 4,
            checkpoints: vec![[length as i32, 3]],
            ..case.sequences[1].clone()
        };
        for setup in each_kernel(&case) {
            let alone = setup.with(case.select(std::slice::from_ref(&moved))).run(&device)?;
            let (batch, len) = (setup.checked(&device)?, case.state_len());
            same(&setup.about(), &alone.y, &case.of_head(&batch.y, &moved.tokens, 0))?;
            for slot in [3, 4] {
                same(&setup.about(), &alone.pool[slot * len..][..len], &batch.pool[len..][..len])?;
            }
        }
    }
    Ok(())
}
