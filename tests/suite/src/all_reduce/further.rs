//! The epilogue's further steps in the corners of the protocols: symmetric memory, multicast and graphs.

use anyhow::Result;
use fastrand::Rng;
use warpweld::Algorithm::{Auto, LamportOneShot, LamportTwoShot, TwoShot};
use warpweld::GroupOptions;

use super::call::{Call, Method, Type};
use super::script;
use super::steps::{Further, Norm, Plain, Residual, Steps};
use crate::harness::image::Packing;
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("further_steps/any_memory", &[3, 4], any_memory).on_every_route(),
        Test::threads("further_steps/second_halves", &[2], second_halves).on_every_route(),
        Test::threads("further_steps/decode", &[4, 8], decode),
        Test::threads("further_steps/graph", &[4], graph),
    ]
}

fn any_memory(rank: &Rank) -> Result<()> {
    let (mut rng, all_steps) = (Rng::with_seed(rank.machine.seed), Steps::all());
    let mut draw = |number: usize| {
        let shape = [rng.usize(..7), [256, 128, rng.usize(1..200)][rng.usize(..3)]];
        Call::draw(&mut rng, shape, &all_steps).with_further(Further::ALL[1 + number % 3])
    };
    let calls = (0..).map(&mut draw).filter(|call| call.further != Further::Off);
    script::run(rank, &Vec::from_iter(calls.take(24)), Packing::Guarded)
}

/// Each way in which `TwoShot` ends, in a workspace that takes only a slice of each shard at once.
fn second_halves(rank: &Rank) -> Result<()> {
    let sharded = Steps { residual: Residual::Gathered, ..Steps::FUSED };
    let mut calls = Vec::new();
    for steps in [
        Steps::FUSED,
        Steps::SHARDED,
        sharded,
        Steps { plain: Plain::OverInput, norm: Norm::GammaBeta, quant: None, ..sharded },
        Steps { residual: Residual::OnlyRead, plain: Plain::Off, ..Steps::FUSED },
        Steps::SUM,
    ] {
        for symmetric in [false, true] {
            let call = Call::new(Type::Bf16, [7, 128], TwoShot, steps).symmetric(symmetric);
            calls.extend(Further::ALL[1..].iter().map(|&further| call.with_further(further)));
        }
    }
    let options = rank.routed(GroupOptions::new::<f32>(rank.world, 128));
    script::run_in(rank, &mut rank.group_with(&options)?, &calls, Packing::Guarded)
}

/// The kernels for a fixed number of ranks, with rows that take a cluster, and with more rows than row groups.
fn decode(rank: &Rank) -> Result<()> {
    let shapes = [[1, 2048], [rank.machine.scale(9, 70), 64], [2, 264]];
    let calls = [LamportOneShot, LamportTwoShot].map(|algorithm| {
        let call = move |(shape, &further)| {
            Call::new(Type::Bf16, shape, algorithm, Steps::FUSED).with_further(further)
        };
        shapes.into_iter().zip(&Further::ALL[1..]).map(call)
    });
    script::run(rank, &Vec::from_iter(calls.into_iter().flatten()), Packing::Guarded)
}

fn graph(rank: &Rank) -> Result<()> {
    let methods =
        Method::SUMS.into_iter().chain([Auto.into()]).zip(Further::ALL[1..].iter().cycle());
    let call = |(method, &further)| {
        Call::new(Type::Bf16, [2, 256], method, Steps::FUSED).with_further(further)
    };
    script::replay(rank, &Vec::from_iter(methods.map(call)))
}
