//! Shapes, strides, world sizes and options.

use anyhow::{Result, anyhow, ensure};
use fastrand::Rng;
use warpweld::{Algorithm, View, ViewMut, bf16};
use warpweld_reference::{compare, fused, sample};

use super::ALGORITHMS;
use super::call::{Call, Data, Steps, TYPES, Type};
use super::script::{self, Script};
use crate::harness::image::{Packing, Skew};
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("awkward_shapes", &[3, 1, 5, 6, 7], awkward_shapes),
        Test::threads("every_option", &[2], every_option),
        Test::ranks("random_calls", &[4, 1, 2, 3, 8], random_calls),
        Test::threads("wide_rows", &[2], wide_rows),
        Test::threads("model_shapes", &[2, 4, 8], model_shapes).only(|machine| !machine.simulated),
        Test::threads("many_ranks", &[9, 16], many_ranks),
        Test::threads("most_ranks", &[64, 32], many_ranks).only(|machine| machine.simulated),
        Test::threads("block_caps", &[2], block_caps),
        Test::threads("auto_follows_the_limit", &[2], auto_follows_the_limit),
        Test::threads("offsets_beyond_32_bits", &[2], far_rows).only(|machine| !machine.simulated),
    ]
}

/// Each shape by each algorithm, plain and fused. The types take turns.
fn calls_of(shapes: impl IntoIterator<Item = [usize; 2]>) -> Vec<Call> {
    let mut calls = Vec::new();
    for shape in shapes {
        for algorithm in ALGORITHMS {
            for steps in [Steps::SUM, Steps::FUSED] {
                calls.push(Call::new(TYPES[calls.len() % 3], shape, algorithm, steps));
            }
        }
    }
    calls
}

fn awkward_shapes(rank: &Rank) -> Result<()> {
    let mut shapes = vec![[0, 64], [3, 0]];
    for tokens in [1, rank.world - 1, rank.world + 1] {
        shapes.extend([1, 7, 63, 65, 4097, 2880].map(|hidden| [tokens, hidden]));
    }
    script::run(rank, &calls_of(shapes), Packing::Guarded)
}

fn every_option(rank: &Rank) -> Result<()> {
    let mut calls = Vec::new();
    for (number, steps) in Steps::all().into_iter().enumerate() {
        for algorithm in ALGORITHMS {
            let call = |shape| Call::new(TYPES[number % 3], shape, algorithm, steps);
            calls.extend([[3, 264], [2, 45]].map(call));
        }
    }
    script::run(rank, &calls, Packing::Guarded)
}

fn random_calls(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed * 100 + rank.world as u64);
    let (count, most_elements) = rank.machine.scale((40, 6_000), (150, 200_000));
    let all_steps = Steps::all();
    let mut draw = || {
        let widest = 1 << rng.u32(3..=usize::ilog2(most_elements));
        let hidden = rng.usize(1..=widest).next_multiple_of([1, 8, 8][rng.usize(..3)]);
        let tokens = rng.usize(1..=(most_elements / hidden).min(rank.machine.scale(12, 300)));
        let mut offset = || [0, 0, 8, 16, 1, 5][rng.usize(..6)];
        let skew = Skew { shift: offset(), padding: offset() };
        Call {
            element: TYPES[rng.usize(..3)],
            shape: [tokens, hidden],
            algorithm: ALGORITHMS[rng.usize(..2)],
            steps: all_steps[rng.usize(..all_steps.len())],
            data: Data::Seeded(rng.u32(..).into()),
            skew: (skew, rng.bool().then(|| rng.usize(..7))),
            dependent: rng.bool(),
        }
    };
    for packing in [Packing::Guarded, Packing::Exact] {
        script::run(rank, &(0..count).map(|_| draw()).collect::<Vec<_>>(), packing)?;
    }
    Ok(())
}

fn wide_rows(rank: &Rank) -> Result<()> {
    let mut shapes = vec![[1, 16_384], [2, 65_536], [1, 65_537]];
    if !rank.machine.simulated {
        shapes.extend([[5, 32_768], [40, 65_536], [3, 131_072], [2, 1 << 20]]);
    }
    script::run(rank, &calls_of(shapes), Packing::Guarded)
}

fn model_shapes(rank: &Rank) -> Result<()> {
    let widths = [576, 2880, 4096, 5120, 7168, 8192, 12_288, 16_384];
    let shapes = widths.into_iter().flat_map(|hidden| [1, 8, 33].map(|tokens| [tokens, hidden]));
    script::run(rank, &calls_of(shapes.chain([[1025, 4096]])), Packing::Guarded)
}

fn many_ranks(rank: &Rank) -> Result<()> {
    script::run(rank, &calls_of([[1, 264], [3, 21], [rank.world + 1, 16]]), Packing::Guarded)
}

/// The ranks' grids differ, and some are too small to hold a row.
fn block_caps(rank: &Rank) -> Result<()> {
    let calls = calls_of([[5, 8192], [7, 100]]);
    for caps in [[1, 512], [3, 2]] {
        let options = Rank::options(script::largest_message(&calls)).max_blocks(caps[rank.index]);
        Script::new(rank, &calls, Packing::Guarded)?.run(&mut rank.group_with(&options)?)?;
    }
    Ok(())
}

fn auto_follows_the_limit(rank: &Rank) -> Result<()> {
    let mut group = rank.group_with(&Rank::options(4096).one_shot_limit(1024))?;
    let shapes = [[2, 256], [3, 256]];
    ensure!(shapes.map(|shape| group.auto_algorithm::<bf16>(shape)) == ALGORITHMS);
    let calls = shapes.map(|shape| Call::new(Type::Bf16, shape, Algorithm::Auto, Steps::FUSED));
    Script::new(rank, &calls, Packing::Guarded)?.run(&mut group)
}

/// Two rows lie exactly 2^32 bytes apart, so a 32-bit offset would make them one.
fn far_rows(rank: &Rank) -> Result<()> {
    let (shape @ [_, hidden], strides) = ([2, 64], [1 << 31, 1]);
    let input = |rank: usize| sample::activations::<bf16>(rank as u64, 2 * hidden);
    let mut group = rank.group(256)?;
    let (x, mut y) = (rank.device.upload(&input(rank.index))?, rank.device.zeros(2 * hidden)?);
    let mut far = rank.device.zeros::<bf16>(strides[0] + hidden)?;
    let address = far.view_mut([strides[0] + hidden])?.address();
    let once = fused::sum((0..rank.world).map(input));
    let twice = fused::sum((0..rank.world).map(|_| &once));
    for algorithm in ALGORITHMS {
        rank.meet()?;
        // SAFETY: both rows are in `far`, and the stream orders the two calls.
        let (written, read) = unsafe {
            let written = ViewMut::from_raw_strided(address, shape, strides);
            (written, View::<bf16, 2>::from_raw_strided(address, shape, strides))
        };
        let stream = &rank.stream;
        group.all_reduce(x.view(shape)?).output(written).algorithm(algorithm).launch(stream)?;
        group.all_reduce(read).output(y.view_mut(shape)?).algorithm(algorithm).launch(stream)?;
        group.synchronize(stream)?;
        compare::same_floats("y", &y.read(stream)?, &twice).map_err(|error| anyhow!(error))?;
    }
    Ok(())
}
