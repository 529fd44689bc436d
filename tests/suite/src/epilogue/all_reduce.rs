//! Random combinations of the steps after every all-reduce, in one piece and in several.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use warpweld::untyped::{AllReduceArgs, GatherResidualArgs, Residual, ResidualShard};
use warpweld::{Algorithm, DType, Error, Format, Group, GroupOptions};

use super::case::{Case, draw_dtype};
use super::placed::{Operands, Placed, place};
use crate::harness::image::{Image, Packing, Uploaded};
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("epilogue/all_reduce", &[2, 3, 8], every_algorithm),
        Test::threads("epilogue/models_steps", &[2, 4], models_steps),
        Test::threads("epilogue/two_shot_steps", &[4], two_shot_steps),
        Test::threads("epilogue/rows_in_pieces", &[3], rows_in_pieces),
        Test::threads("epilogue/long_rows_in_pieces", &[2], long_rows_in_pieces),
        Test::threads("epilogue/other_steps_on_a_peer", &[2], other_steps_on_a_peer)
            .only(|machine| !machine.forced_sm80),
    ]
}

#[derive(Clone, Copy, Debug)]
enum Method {
    By(Algorithm),
    /// The two-shot, on a sharded residual if the call updates one. It is gathered afterwards.
    Sharded,
    Deferred,
}

/// The methods that can cut a message into pieces come first.
const METHODS: [Method; 6] = [
    Method::By(Algorithm::LamportOneShot),
    Method::By(Algorithm::LamportTwoShot),
    Method::By(Algorithm::OneShot),
    Method::By(Algorithm::TwoShot),
    Method::Sharded,
    Method::Deferred,
];

fn launch(
    rank: &Rank,
    group: &mut Group,
    (placed, method): &(Placed, Method),
    memory: &Uploaded,
) -> Result<()> {
    // SAFETY: the case was placed in this memory, and dropping that waits for the device.
    let operands = || unsafe { placed.operands(memory) };
    let Operands { input, epilogue, quantized } = operands()?;
    let mut shard = match (&epilogue.residual, method) {
        (Some(Residual::InPlace(residual)), Method::Sharded) => {
            Some(ResidualShard::new(group, residual)?)
        }
        _ => None,
    };
    let mut args = AllReduceArgs::new(input);
    (args.epilogue, args.quantized, args.residual_shard) = (epilogue, quantized, shard.as_mut());
    args.algorithm = match method {
        Method::By(algorithm) => *algorithm,
        Method::Sharded => Algorithm::TwoShot,
        Method::Deferred => return Ok(args.launch_deferred(group, &rank.stream)?.finish()?),
    };
    args.launch(group, &rank.stream)?;
    if let (Some(Residual::InPlace(residual)), Some(shard)) =
        (operands()?.epilogue.residual, &mut shard)
    {
        GatherResidualArgs::new(residual, shard).launch(group, &rank.stream)?;
    }
    Ok(())
}

/// Runs the calls back to back, and checks all their memory.
fn run(rank: &Rank, group: &mut Group, calls: impl Iterator<Item = (Case, Method)>) -> Result<()> {
    let (mut image, ranks) = (Image::new(Packing::Guarded), (rank.index, Some(rank.world)));
    let placed = calls.map(|(case, method)| Ok((place(case, &mut image, ranks)?, method)));
    let placed = placed.collect::<Result<Vec<_>>>()?;
    let memory = image.upload(&rank.device)?;
    rank.host_barrier()?;
    let launched = placed.iter().try_for_each(|call| {
        launch(rank, group, call, &memory)
            .with_context(|| format!("{:?} by {:?}", call.0.case, call.1))
    });
    let finished = group.synchronize(&rank.stream);
    launched?;
    finished?;
    memory.check(&rank.stream)
}

fn every_algorithm(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed + rank.world as u64);
    let rounds = if rank.world == 2 && !rank.machine.forced_sm80 { 12 } else { 4 };
    let calls = METHODS.repeat(rounds).into_iter().map(|method| {
        let widest = if rank.world == 8 { rank.machine.scale(512, 2880) } else { 2880 };
        let hidden = [widest, 128, 272, rng.usize(1..300)][rng.usize(..4)];
        let (dtype, rows) = (draw_dtype(&mut rng), rng.usize(1..if hidden > 300 { 3 } else { 6 }));
        (Case::draw(&mut rng, dtype, [rows, hidden]), method)
    });
    run(rank, &mut rank.group(32 << 10)?, calls)
}

/// A residual and RMSNorm, in place and all in bf16.
fn residual_and_norm(shape: [usize; 2]) -> Case {
    let narrow = Some(DType::Bf16);
    Case { residual: narrow, in_place: true, gamma: narrow, ..Case::new(DType::Bf16, shape) }
}

/// Gemma's steps and GPT-2's have kernels of their own, which random steps would seldom reach.
fn models_steps(rank: &Rank) -> Result<()> {
    let narrow = Some(DType::Bf16);
    let calls = [[1, 2880], [5, 136]].into_iter().flat_map(|shape| {
        let usual = residual_and_norm(shape);
        let gemma = Case { sandwich: narrow, weight_bias: 1.0, ..usual };
        [
            gemma,
            Case { in_place: false, format: Some(Format::Fp8PerToken), ..gemma },
            Case { layer_norm: true, has_nan: true, ..usual },
            Case { bias: narrow, layer_norm: true, beta: narrow, ..usual },
        ]
    });
    run(rank, &mut rank.group(8 << 10)?, calls.map(|case| (case, METHODS[0])))
}

/// The two-shot of 4 ranks has kernels of its own for these steps. One shape has an odd number of packs, which
/// leaves a lane without the partner that it stores an `f32` residual with, and several rows for each CTA.
fn two_shot_steps(rank: &Rank) -> Result<()> {
    let (narrow, wide) = (Some(DType::Bf16), Some(DType::F32));
    let calls = [[1, 2880], [7, 136]].into_iter().flat_map(|shape| {
        let usual = residual_and_norm(shape);
        let branches = Case { branch: Some([0.22, -1.7]), ..usual };
        [
            Case { format: Some(Format::Fp8PerToken), ..branches },
            Case { bias: narrow, scale: Some(0.0375), weight_bias: 1.0, ..branches },
            Case { residual: wide, ..usual },
            Case { in_place: false, residual_out: wide, has_nan: true, ..usual },
            Case { sandwich: narrow, weight_bias: 1.0, ..usual },
            Case { bias: narrow, layer_norm: true, beta: narrow, ..usual },
        ]
    });
    let mut group = rank.group_with(&rank.routed(Rank::options(32 << 10)).max_blocks(4))?;
    run(rank, &mut group, calls.map(|case| (case, METHODS[1])))
}

fn rows_in_pieces(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed);
    let calls = METHODS[..5].repeat(3).into_iter().map(|method| {
        let shape = [rng.usize(12..20), [128, 100][rng.usize(..2)]];
        let case = Case::draw(&mut rng, DType::Bf16, shape);
        (Case { branch: Some([0.5, 0.3]), ..case }, method)
    });
    let options = GroupOptions::new::<f32>(rank.world + 1, 128);
    run(rank, &mut rank.group_with(&rank.routed(options))?, calls)
}

/// Without a norm, a call may be cut in the middle of a row. An `f32` operand then moves twice as far.
fn long_rows_in_pieces(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed);
    let types = [[DType::F32, DType::F16], [DType::F16, DType::F32], [DType::F32; 2]];
    let calls = METHODS[..4].iter().flat_map(|&method| types.map(|types| (method, types)));
    let calls = calls.map(|(method, [bias, z])| {
        let shape = [2, [1024, 777][rng.usize(..2)]];
        let case = Case::draw(&mut rng, DType::F16, shape).elementwise();
        let (bias, branch) = (Some(bias), Some([0.5, 0.3]));
        let residual = Some(if case.in_place { z } else { DType::F16 });
        let residual_out = (!case.in_place).then_some(z);
        (Case { bias, branch, residual, residual_out, ..case }, method)
    });
    let options = GroupOptions::new::<f32>(1, 250);
    run(rank, &mut rank.group_with(&rank.routed(options))?, calls)
}

/// With a sharded residual, each rank computes some rows for all, so any difference in the steps matters.
fn other_steps_on_a_peer(rank: &Rank) -> Result<()> {
    let (narrow, wide) = (Some(DType::Bf16), Some(DType::F32));
    let usual = Case {
        branch: Some([0.5, 0.25]),
        scale: Some(0.5),
        residual: narrow,
        in_place: true,
        gamma: narrow,
        weight_bias: 1.0,
        ..Case::new(DType::Bf16, [2, 64])
    };
    for other in [
        Case { bias: narrow, ..usual },
        Case { sandwich: narrow, ..usual },
        Case { branch: Some([0.5, 0.5]), ..usual },
        Case { branch: Some([0.25, 0.25]), ..usual },
        Case { scale: Some(0.25), ..usual },
        Case { residual: wide, ..usual },
        Case { gamma: wide, ..usual },
        Case { layer_norm: true, ..usual },
        Case { weight_bias: 2.0, ..usual },
    ] {
        let call = (if rank.index == 0 { usual } else { other }, Method::Sharded);
        let outcome = run(rank, &mut rank.group(1024)?, [call].into_iter());
        let cause = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref::<Error>);
        ensure!(matches!(cause, Some(Error::OutOfStep { .. })), "{other:?} gave {outcome:?}");
        rank.host_barrier()?;
    }
    Ok(())
}
