//! Calls against the reference, alone and under every algorithm. The reference rounds the finalize before it
//! sums over the ranks, so a fused call has the bits of the two separate ones.

use anyhow::Result;
use fastrand::Rng;
use warpweld::Algorithm::{Auto, LamportOneShot, LamportTwoShot, TwoShot};
use warpweld::{Accumulation, GroupOptions, bf16};

use crate::all_reduce::call::{Call, Method, TYPES, Type};
use crate::all_reduce::experts::Routing;
use crate::all_reduce::script;
use crate::all_reduce::steps::{Further, Residual, Steps};
use crate::harness::image::Packing;
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("moe/alone", &[1], alone),
        Test::ranks("moe/all_reduce", &[3, 2], all_reduce).on_every_route(),
        Test::threads("moe/decode", &[2, 4, 8], decode),
        Test::threads("moe/pieces", &[3], pieces).on_every_route(),
        Test::threads("moe/sums_in_the_switch", &[2], sums_in_the_switch)
            .on_every_route()
            .only(|machine| machine.multicast),
        Test::threads("moe/graph", &[2], graph),
    ]
}

fn draw(rng: &mut Rng, shape: [usize; 2], method: Method) -> Call {
    let mut call = Call::draw(rng, shape, &Steps::all());
    let steps = if rng.u8(..4) == 0 { Steps::SUM } else { call.steps };
    (call.method, call.steps) = (method, Call::new(call.element, shape, method, steps).steps);
    if rng.bool() {
        // Only aligned rows of 16 bits take the fast kernels.
        (call.element, call.skew) = (TYPES[rng.usize(..2)], Default::default());
    }
    let further = Further::ALL[rng.usize(..8).saturating_sub(4)];
    Call { experts: Some(Routing::draw(rng)), ..call }.with_further(further)
}

fn typical(shape: [usize; 2], method: impl Into<Method>, steps: Steps) -> Call {
    Call { experts: Some(Routing::TYPICAL), ..Call::new(Type::Bf16, shape, method, steps) }
}

fn alone(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed);
    let mut calls = Vec::from_iter((0..80).map(|_| {
        let shape = [rng.usize(..6), [256, 128, 320, rng.usize(..200)][rng.usize(..4)]];
        draw(&mut rng, shape, Method::Alone)
    }));
    // These rows take a cluster, a whole CTA, and several CTAs that are no cluster.
    for shape in [[1, 7168], [rank.machine.scale(5, 150), 2880], [1, 16_392]] {
        let steps = if shape[1] < 10_000 { &[Steps::SUM, Steps::FUSED][..] } else { &[Steps::SUM] };
        calls.extend(steps.iter().map(|&steps| typical(shape, Method::Alone, steps)));
    }
    let many_choices = Some(Routing { top_k: 35, ..Routing::TYPICAL });
    calls.push(Call { experts: many_choices, ..typical([2, 64], Method::Alone, Steps::SUM) });
    script::run_in(rank, &mut rank.group(0)?, &calls, Packing::Exact)
}

fn all_reduce(rank: &Rank) -> Result<()> {
    let mut rng = Rng::with_seed(rank.machine.seed + rank.world as u64);
    let methods = [&Method::SUMS[..], &[TwoShot.into(), Auto.into()]].concat().repeat(4);
    let calls = Vec::from_iter(methods.into_iter().map(|method| {
        let shape = [rng.usize(..7), [256, 128, 320, rng.usize(1..200)][rng.usize(..4)]];
        draw(&mut rng, shape, method)
    }));
    script::run(rank, &calls, Packing::Guarded)
}

/// The kernels for a fixed number of ranks, with rows that take a cluster, and with more rows than row groups.
fn decode(rank: &Rank) -> Result<()> {
    let mut calls = Vec::new();
    for method in [LamportOneShot, LamportTwoShot] {
        calls.push(typical([1, rank.machine.scale(2048, 7168)], method, Steps::FUSED));
        calls.push(typical([rank.machine.scale(9, 70), 64], method, Steps::FUSED));
        calls.push(typical([3, 512], method, Steps::FUSED).with_further(Further::Gpt2));
        calls.push(Call { element: Type::F16, ..typical([2, 264], method, Steps::IN_PLACE) });
    }
    script::run(rank, &calls, Packing::Guarded)
}

/// Messages are cut by rows, in the middle of a row, and into slices of each rank's shard.
fn pieces(rank: &Rank) -> Result<()> {
    let mut calls = Vec::new();
    for method in Method::SUMS.into_iter().filter(|&method| method != Method::Deferred) {
        let gated = Some(Routing {
            top_k: 2,
            is_indexed: calls.len() % 2 == 0,
            gate: Some(Type::Bf16),
            ..Routing::TYPICAL
        });
        for (shape, steps) in
            [([19, 128], Steps::FUSED), ([2, 2048], Steps::IN_PLACE), ([2, 1001], Steps::SUM)]
        {
            calls.push(Call { experts: gated, ..typical(shape, method, steps) });
        }
    }
    for steps in [Steps::SHARDED, Steps { residual: Residual::Gathered, ..Steps::FUSED }] {
        calls.extend(
            [false, true].map(|symmetric| typical([14, 128], TwoShot, steps).symmetric(symmetric)),
        );
    }
    let options = rank.routed(GroupOptions::new::<bf16>(2 * rank.world, 128));
    script::run_in(rank, &mut rank.group_with(&options)?, &calls, Packing::Guarded)
}

/// Two addends have only one order, so the switch gives the reference's sums.
fn sums_in_the_switch(rank: &Rank) -> Result<()> {
    let calls = Method::SUMS.map(|method| typical([3, 256], method, Steps::FUSED));
    let options = rank.routed(Rank::options(2048)).load_reduce(Accumulation::F32);
    script::run_in(rank, &mut rank.group_with(&options)?, &calls, Packing::Guarded)
}

fn graph(rank: &Rank) -> Result<()> {
    rank.device.prepare_moe_finalize::<bf16>()?;
    let methods = Method::SUMS.into_iter().chain([Method::Alone]);
    script::replay(
        rank,
        &Vec::from_iter(methods.map(|method| typical([2, 256], method, Steps::FUSED))),
    )
}
