//! Tests the types and the tables that engines bring: a null slot, strided slots, speculation, and operands
//! of any float type.

use anyhow::{Context, Result, ensure};
use warpweld::untyped::prepare_mamba2;
use warpweld::{DType, bf16, f16};
use warpweld_reference::sample;

use super::call::checked;
use super::case::{Case, Results, Sequence};
use super::mixed::{FLOATS, JUNK, Mixed, MixedCall, STATES, Speculation, code};
use super::shapes::random_skew;
use super::support::{device, reported};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/engines/scans", |machine| random_calls(machine, Kind::Scan)),
        Test::on_each_target("ssd/engines/decodes", |machine| random_calls(machine, Kind::Decode)),
        Test::on_each_target("ssd/engines/speculation", |machine| {
            random_calls(machine, Kind::Speculation)
        }),
        Test::on_each_target("ssd/engines/same_bits", same_bits),
        Test::on_each_target("ssd/engines/long_f32", long_f32),
        Test::on_each_target("ssd/engines/split_padding", split_padding),
        Test::on_each_target("ssd/engines/bad_speculation", bad_speculation),
        Test::alone("ssd/engines/graph", graph),
    ]
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Scan,
    Decode,
    Speculation,
}

/// A case whose activations have all the bits of `f32`, until they are [rounded](Mixed::rounded).
pub fn precise_case(seed: u64, sizes: [usize; 4], lengths: &[usize]) -> Case {
    let case = Case::new::<bf16>(seed, sizes, lengths);
    Case { tokens: sample::tokens::<f32>(seed, &case.layer, case.token_count()), ..case }
}

fn random_calls(machine: Machine, kind: Kind) -> Result<()> {
    let device = device(machine)?;
    // Fifteen rounds have every pair of types.
    for round in 0..machine.scale(if kind == Kind::Scan { 15 } else { 30 }, 45) {
        let seed = machine.seed * 1000 + round as u64;
        let mixed = random_call(seed, kind, FLOATS[round % 3], STATES[round % 5]);
        let Mixed { case, activations, dt, states, null_slot, .. } = &mixed;
        let about = format!("{activations}, {dt}, {states}, {null_slot:?}, {:?}", case.sequences);
        mixed.checked(&device).with_context(|| format!("seed {seed}: {about}"))?;
    }
    Ok(())
}

fn random_call(seed: u64, kind: Kind, activations: DType, states: DType) -> Mixed {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let groups = rng.usize(1..3);
    let state_size = [16, 48, 128, 144, 256][rng.usize(..5)]
        - 8 * usize::from(code(states).is_none() && rng.bool());
    let sizes = [groups * rng.usize(1..3), [8, 24, 72][rng.usize(..3)], groups, state_size];
    let longest = if kind != Kind::Scan {
        4
    } else if activations == DType::F32 {
        20
    } else {
        80
    };
    let lengths = Vec::from_iter((0..rng.usize(1..4)).map(|_| rng.usize(..=longest)));
    // Some tokens lie after the last offset, and no sequence uses slot 0.
    let case = precise_case(seed, sizes, &[&lengths[..], &[rng.usize(..3)]].concat());
    let (mut sequences, slots) = Sequence::random(rng, &lengths);
    for it in &mut sequences {
        let slots = [&mut it.read, &mut it.write]
            .into_iter()
            .chain(it.checkpoints.iter_mut().map(|it| &mut it[1]));
        slots.filter(|slot| **slot >= 0).for_each(|slot| *slot += 1);
        it.checkpoints.push([0, -1]);
    }
    let mut case = Case { sequences, skew: random_skew(rng), decodes: kind != Kind::Scan, ..case }
        .with_slots(slots + 1);
    case.tokens.z = case.tokens.z.filter(|_| rng.bool());
    if rng.bool() {
        case.layer.d = Some(sample::uniform::<f32>(rng, sizes[0] * sizes[1], [0.0, 1.0]));
    }
    let mut mixed = Mixed {
        dt: if rng.u8(..4) == 0 { FLOATS[rng.usize(..3)] } else { activations },
        vectors: [(); 3].map(|()| FLOATS[rng.usize(..3)]),
        null_slot: [None, Some(0), Some(0), Some(-1)][rng.usize(..4)],
        ..Mixed::new(case, activations, states)
    };
    if kind == Kind::Speculation {
        let mut free = Vec::from_iter(1..=slots as i32);
        rng.shuffle(&mut free);
        let mut speculation = Speculation { table: Vec::new(), accepted: Vec::new() };
        for (row, length) in free.chunks(4).zip(lengths) {
            let (mut row, mut accepted) = (row.to_vec(), rng.usize(..=4));
            row[length.max(accepted).max(1)..].fill(JUNK);
            match rng.u8(..5) {
                0 => (row[0], accepted) = (-1, JUNK as usize),
                1 if accepted != 2 => row[1] = -1,
                _ => (),
            }
            speculation.table.push(row);
            speculation.accepted.push(accepted as i32);
        }
        mixed = mixed.speculating(speculation);
    }
    mixed.case = mixed.case.poison();
    mixed.rounded()
}

/// How a call names its slots and holds its vectors changes no bit, though it changes the kernel.
fn same_bits(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (decodes, length) in [(false, 70), (true, 2)] {
        let case = Case { decodes, ..precise_case(machine.seed, [2, 24, 1, 40], &[3, length]) };
        let plain = Mixed::new(case, DType::Bf16, DType::F16);
        let mixed =
            Mixed { vectors: [DType::F16, DType::Bf16, DType::F16], null_slot: Some(-1), ..plain }
                .rounded();
        mixed.run(&device)?.same_as(&checked::<bf16, f16>(&device, &mixed.case)?)?;
    }
    Ok(())
}

/// The errors of a slow decay do not add up over a long prompt.
fn long_f32(machine: Machine) -> Result<()> {
    let mut case = precise_case(machine.seed, [1, 8, 1, 16], &[machine.scale(600, 4000)]);
    case.layer.a = vec![-0.02];
    Mixed::new(case, DType::F32, DType::F32).checked(&device(machine)?).map(drop)
}

/// Padding is zeros even if it is long enough to be split, and a split sequence can use an 8-bit pool.
fn split_padding(machine: Machine) -> Result<()> {
    let mut case = precise_case(machine.seed, [1, 8, 1, 16], &[2048, 2050, 5]);
    case.sequences.pop();
    (case.sequences[0].read, case.sequences[0].write) = (-1, -1);
    case.sequences[1].checkpoints = vec![[1500, 2]];
    let mixed = Mixed { null_slot: Some(0), ..Mixed::new(case.poison(), DType::Bf16, DType::I8) };
    mixed.rounded().checked(&device(machine)?).map(drop)
}

/// Three sequences of which the middle one has `length` tokens, with three slots each.
fn three_sequences(seed: u64, length: usize, types: [DType; 2]) -> Mixed {
    let case = precise_case(seed, [1, 8, 1, 16], &[2, length, 3]).with_slots(10);
    let table = vec![vec![1, 2, 3], vec![4, 5, 6], vec![7, 8, 9]];
    let speculation = Some(Speculation { table, accepted: vec![1, 2, 3] });
    Mixed {
        null_slot: Some(0),
        speculation,
        ..Mixed::new(Case { decodes: true, ..case }, types[0], types[1])
    }
    .rounded()
}

/// One pair of types for each kernel that speculates.
const KERNELS: [[DType; 2]; 4] = [
    [DType::Bf16, DType::Bf16],
    [DType::F32, DType::F32],
    [DType::Bf16, DType::I8],
    [DType::F16, DType::E4m3],
];

fn bad_speculation(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    // The middle sequence's length, row and count; the entry that is reported; the slots that become NaN.
    let flaws: [(_, _, _, _, &[usize]); 7] = [
        (2, [4, 5, 6], 4, ("num_accepted_tokens", 4), &[4, 5]),
        (2, [4, 5, 6], -1, ("num_accepted_tokens", -1), &[4, 5]),
        (4, [4, 5, 6], 1, ("offsets", 4), &[4, 5, 6]),
        (2, [4, 5, 10], 3, ("slots", 10), &[4, 5]),
        (2, [4, 11, 6], 1, ("slots", 11), &[4]),
        (2, [4, 4, 6], 1, ("slots", 4), &[]),
        (2, [4, 1, 6], 1, ("slots", 1), &[]),
    ];
    for (types, (length, row, count, entry, lost)) in
        KERNELS.into_iter().flat_map(|it| flaws.map(|flaw| (it, flaw)))
    {
        let mut mixed = three_sequences(machine.seed, length, types);
        let speculation = mixed.speculation.as_mut().context("no speculation")?;
        (speculation.table[1], speculation.accepted[1]) = (row.into(), count);
        let failed = if row[1] == 1 { 0..2 } else { 1..2 };
        let (stream, mut call) = (device.stream()?, MixedCall::new(&device, &mixed)?);
        call.launch(&device, &stream)?;
        reported(&stream, &device, entry, &Vec::from_iter(failed.clone()))?;
        let Results { y, pool } = call.results(&stream)?;
        for (index, it) in mixed.case.sequences.iter().enumerate() {
            let own = &y[8 * it.tokens.start..8 * it.tokens.end];
            let is_right = own.iter().all(|y| y.is_nan() == failed.contains(&index));
            ensure!(is_right, "{types:?}, {entry:?}: the outputs of sequence {index}");
        }
        for (slot, state) in pool.chunks(128).enumerate() {
            let is_right = state.iter().all(|it| it.is_nan() == lost.contains(&slot));
            ensure!(is_right, "{types:?}, {entry:?}: slot {slot}");
        }
    }
    Ok(())
}

/// A prepared device captures each kernel's first call, and the replay follows the counts as they are then.
fn graph(machine: Machine) -> Result<()> {
    for types in KERNELS {
        let device = device(machine)?;
        let device = device.with_target(device.info().target)?;
        prepare_mamba2(&device, types[0], 16)?;
        let mixed = three_sequences(machine.seed, 1, types);
        let (stream, mut call) = (device.stream()?, MixedCall::new(&device, &mixed)?);
        let graph = stream.capture(|| call.launch(&device, &stream))?;
        let later = Speculation {
            accepted: vec![3, 0, 2],
            ..mixed.speculation.clone().context("no speculation")?
        };
        call.accepted.overwrite(&stream, &later.accepted)?;
        // SAFETY: `call` still owns every buffer that the graph uses.
        unsafe { graph.launch(&stream) }?;
        mixed.clone().speculating(later).check(&call.results(&stream)?)?;
    }
    Ok(())
}
