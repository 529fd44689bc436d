//! Tests of switch channels, of pipelines, and of packets that order plain data.

use anyhow::{Result, ensure};
use warpweld::plan::{Builder, Chunks, Collective, Plan};
use warpweld::{bf16, f16, internals};
use warpweld_plan::program::{Action, ChunkRef, Move, Owner, Pipeline, Program, Step};
use warpweld_reference::Storage;

use super::script::{Call, Script, group, random};
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("plans/switch", &[3], switch).on_every_route(),
        Test::threads("plans/pipelines", &[3], pipelines),
        Test::threads("plans/packets_as_signals", &[2], packets_as_signals),
    ]
}

pub fn step(action: Action) -> Step {
    Step { action, name: "test", op: Some(0) }
}

pub fn blocks_of(program: &mut Program) -> impl Iterator<Item = &mut Vec<Step>> {
    program.ranks.iter_mut().flat_map(|rank| &mut rank.blocks)
}

/// Rewrites a built-in plan so that each list of every rank's chunks becomes one range of a switch
/// group.
fn with_switch_channels(builder: Builder) -> Result<Plan> {
    let mut program = Program::try_from(builder)?;
    let ranks = program.ranks.len();
    program.groups = vec![(0..ranks as u32).collect()];
    for step in blocks_of(&mut program).flatten() {
        let Action::Move(Move { sources, destinations, .. }) = &mut step.action else { continue };
        for ranges in [sources, destinations].into_iter().filter(|ranges| ranges.len() > 1) {
            *ranges = vec![ChunkRef { owner: Owner::Group(0), ..ranges[0] }];
        }
    }
    Ok(internals::plan_of(program)?)
}

/// Returns small integers, whose sums are exact in any order.
pub fn exact<T: Storage>(seed: u64, len: usize) -> Vec<T> {
    random(seed, len).into_iter().map(|word| T::round_from((word % 31) as f32 - 15.0)).collect()
}

fn switch(rank: &Rank) -> Result<()> {
    let (mut group, ranks, bytes) = (group(rank)?, rank.world, rank.machine.scale(1536, 3 << 18));
    let mut rooted = Builder::new("rooted", Collective::Broadcast, ranks, 1);
    let outputs = (0..ranks).map(|peer| Chunks::output(0..1).on(peer));
    rooted.block(0, 0).copy(Chunks::input(0..1), outputs);
    for builder in [
        rooted,
        Builder::all_reduce(ranks, 2),
        Builder::reduce_scatter(ranks, 2),
        Builder::all_gather(ranks, 2),
    ] {
        for plan in
            [with_switch_channels(builder.clone())?, with_switch_channels(builder.in_place(true))?]
        {
            let mut script = Script::of(rank, &mut group, &plan, bytes)?;
            let call = Call::fitting(&plan, bytes);
            let moved = || {
                rank.device.traffic().map(|all| all.remote_bytes_read + all.remote_bytes_written)
            };
            let before = moved();
            script.run_with(&[call], exact::<f32>)?;
            let between = moved();
            // When the buffers are at different offsets, no multicast address fits all ranks.
            script.run_with(&[Call { shift: 16 * rank.index, ..call }], exact::<f32>)?;
            let moves_data = rank.index == 0 || plan.collective() != Collective::Broadcast;
            if let (Some(before), Some(between), Some(after), true) =
                (before, between, moved(), moves_data)
            {
                let (aligned, shifted) = (between - before, after - between);
                ensure!(
                    (aligned < shifted) == rank.machine.multicast,
                    "{plan:?} moved {aligned} and {shifted} bytes"
                );
            }
            script.run(&[call])?;
            script.run_with(&[call], exact::<bf16>)?;
            script.run_with(&[Call { len: 5 * rank.world, ..call }; 2], exact::<f16>)?;
        }
    }
    Ok(())
}

/// Returns a ring in which two blocks fill scratch, and a third forwards each round that both have
/// released.
pub fn pipelined_ring(ranks: usize, unit: u64) -> Result<Plan> {
    let mut builder = Builder::new("ring", Collective::SendReceive, ranks, 1);
    for rank in 0..ranks {
        for share in 0..2 {
            builder
                .block(rank, share)
                .share(share, 2)
                .copy(Chunks::input(0..1), [Chunks::scratch(0..1)]);
        }
        builder
            .block(rank, 2)
            .copy(Chunks::scratch(0..1), [Chunks::output(0..1).on((rank + 1) % ranks)]);
    }
    let mut program = Program::try_from(builder)?;
    for rank in &mut program.ranks {
        (rank.semaphores, rank.barriers) = (vec![0], vec![2]);
        for (block, steps) in rank.blocks.iter_mut().enumerate() {
            match block {
                2 => steps.insert(0, step(Action::Acquire(vec![0, 0]))),
                _ => steps.extend([Action::Release(vec![0]), Action::Barrier(0)].map(step)),
            }
            let pipeline = Pipeline { unit, chunks: 1, steps: std::mem::take(steps) };
            steps.push(step(Action::Pipeline(pipeline)));
        }
    }
    Ok(internals::plan_of(program)?)
}

fn pipelines(rank: &Rank) -> Result<()> {
    let (mut group, unit) = (group(rank)?, rank.machine.scale(96, 48 << 10));
    let plan = pipelined_ring(rank.world, unit as u64)?;
    let calls = [16, unit, 7 * unit + 16, 2 * unit].map(|bytes| Call::fitting(&plan, bytes));
    Script::of(rank, &mut group, &plan, 8 * unit)?.run(&calls)
}

/// In this plan, only a packet tells the receiver that the plain data before it has arrived.
fn packets_as_signals(rank: &Rank) -> Result<()> {
    let mut builder = Builder::new("flagged", Collective::SendReceive, 2, 2);
    for (own, peer) in [(0, 1), (1, 0)] {
        builder
            .block(own, 0)
            .copy(Chunks::input(0..1), [Chunks::scratch(0..1).on(peer)])
            .copy(Chunks::input(1..2), [Chunks::packets(0..1).on(peer)])
            .copy(Chunks::packets(0..1), [Chunks::output(1..2)])
            .copy(Chunks::scratch(0..1), [Chunks::output(0..1)]);
    }
    let (mut group, plan, bytes) =
        (group(rank)?, Plan::new(builder)?, rank.machine.scale(2048, 1 << 18));
    ensure!(plan.additions().is_empty(), "it gained {}", plan.additions());
    Script::of(rank, &mut group, &plan, bytes)?.run(&[Call::fitting(&plan, bytes); 4])
}
