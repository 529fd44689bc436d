//! Sums that the NVSwitch does (NVLS).

use anyhow::{Result, ensure};
use fastrand::Rng;
use warpweld::{Accumulation, Algorithm, Group, bf16};

use super::call::{Call, Data, Method, Type};
use super::script::{self, largest_message};
use super::steps::Steps;
use crate::harness::image::Packing;
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    let by_multicast = |test: Test| test.on_every_route().only(|machine| machine.multicast);
    vec![
        by_multicast(Test::ranks("load_reduce", &[4, 2, 3, 8], load_reduce)),
        by_multicast(Test::threads("accumulation", &[8], accumulation)),
    ]
}

fn group(rank: &Rank, bytes: usize, accumulation: Accumulation) -> Result<Group> {
    rank.group_with(&rank.routed(Rank::options(bytes)).load_reduce(accumulation))
}

fn load_reduce(rank: &Rank) -> Result<()> {
    let (mut rng, all_steps) =
        (Rng::with_seed(rank.machine.seed + rank.world as u64), Steps::all());
    for accumulation in [Accumulation::F32, Accumulation::Element] {
        let mut draw = || {
            let hidden = [256, 1024, 96, rng.usize(1..600)][rng.usize(..4)];
            let shape = [rng.usize(1..rank.machine.scale(8, 200)), hidden];
            Call::draw(&mut rng, shape, &all_steps).with(Data::Integers(rng.u32(..).into()))
        };
        let calls: Vec<_> =
            (0..rank.machine.scale(120 / rank.world, 200)).map(|_| draw()).collect();
        let mut group = group(rank, largest_message(&calls), accumulation)?;
        script::run_in(rank, &mut group, &calls, Packing::Guarded)?;
    }
    let in_pieces = |method| {
        Call::new(Type::F16, [5 * rank.world + 1, 96], method, Steps::SHARDED)
            .with(Data::Integers(1))
    };
    let calls = [Algorithm::TwoShot.into(), Algorithm::OneShot.into(), Method::ReduceScatter]
        .map(in_pieces);
    script::run_in(
        rank,
        &mut group(rank, 192 * rank.world, Accumulation::F32)?,
        &calls,
        Packing::Guarded,
    )
}

/// In bf16, 256 + 1 is 256. For each element one rank holds 256 and seven hold 1, so the sum shows the type
/// in which the switch accumulates.
fn accumulation(rank: &Rank) -> Result<()> {
    const LEN: usize = 512;
    let addend = |index: usize| bf16::from_f32(if index % 8 == rank.index { 256.0 } else { 1.0 });
    for accumulation in [Accumulation::F32, Accumulation::Element] {
        let mut group = group(rank, 2 * LEN, accumulation)?;
        let mut data = group.symmetric_zeros::<bf16>(rank.bootstrap, LEN)?;
        data.write(&rank.stream, &(0..LEN).map(addend).collect::<Vec<_>>())?;
        let call = group.all_reduce_in_place(data.view_mut([1, LEN])?);
        call.algorithm(Algorithm::TwoShot).launch(&rank.stream)?;
        group.synchronize(&rank.stream)?;
        let sums = data.read(&rank.stream)?;
        ensure!(sums.iter().all(|sum| (256.0..=264.0).contains(&sum.to_f32())), "{sums:?}");
        let rounded_once = sums.iter().all(|&sum| sum == bf16::from_f32(263.0));
        match accumulation {
            Accumulation::F32 => ensure!(rounded_once, "{sums:?}"),
            // A switch is free to be more exact than it was asked to be.
            _ => ensure!(!rounded_once || !rank.machine.simulated, "the sums are those of f32"),
        }
        rank.host_barrier()?;
    }
    Ok(())
}
