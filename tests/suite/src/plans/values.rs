//! Runs the built-in plans on every type, size and kind of buffer.

use std::time::Duration;

use anyhow::{Result, ensure};
use warpweld::plan::{
    Builder, Chunks, Collective, ExecutorOptions, Packet, Plan, Reducible, Reduction,
};
use warpweld::{bf16, f16, internals};
use warpweld_reference::plans::Value;
use warpweld_reference::{Storage, sample};

use super::script::{BufferUse, Call, Script, group, random};
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("plans/built_ins", &[3, 1, 2, 8], built_ins),
        Test::threads("plans/types", &[3], types),
        Test::threads("plans/many_senders", &[4, 7, 10], many_senders)
            .only(|machine| !machine.forced_sm80),
        Test::threads("plans/odd_sizes", &[3], odd_sizes).only(|machine| !machine.forced_sm80),
        Test::threads("plans/custom", &[2], custom).only(|machine| !machine.forced_sm80),
        Test::threads("plans/flag_wrap", &[3], flag_wrap),
        Test::ranks("plans/memory_and_packets", &[2], memory_and_packets).on_every_route(),
    ]
}

/// Returns the built-in plans, and the root of the broadcasts among them.
fn all_built_ins(world: usize) -> Result<(Vec<Plan>, usize)> {
    let (ranks, root) = (world, world - 1);
    let builders = [
        Builder::all_reduce(ranks, 2),
        Builder::all_reduce_packets(ranks, 3),
        Builder::all_gather(ranks, 2),
        Builder::reduce_scatter(ranks, 1),
        Builder::broadcast(ranks, 2, root),
    ];
    let both_ways =
        builders.into_iter().flat_map(|builder| [builder.clone(), builder.in_place(true)]);
    let plans = both_ways.chain([Builder::all_to_all(ranks, 2)]).map(Plan::new);
    Ok((plans.collect::<Result<_, _>>()?, root))
}

/// The executors have no staging buffers, so none of these calls is copied.
fn built_ins(rank: &Rank) -> Result<()> {
    let (mut group, (plans, root)) = (group(rank)?, all_built_ins(rank.world)?);
    for plan in plans {
        let calls =
            rank.machine.scale([700, 1], [300_000, 1]).map(|bytes| Call::fitting(&plan, bytes));
        let options = ExecutorOptions::new(4 * rank.world * calls[0].len).staging_limit(0);
        let mut script = Script::new(rank, &mut group, std::slice::from_ref(&plan), &options)?;
        (script.outcome.root, script.buffer_use) = (root, BufferUse::Separate);
        script.symmetric = plan.name() != "allreduce_packets";
        script.run(&calls)?;
    }
    Ok(())
}

fn types(rank: &Rank) -> Result<()> {
    /// The data has zeros of both signs. For the minimum and the maximum, it also has a NaN on one
    /// rank.
    fn floats<T: Reducible + Storage + Value>(
        script: &mut Script,
        calls: &[Call],
        world: u64,
    ) -> Result<()> {
        let skips_nan = script.outcome.reduction != Reduction::Sum;
        script.run_with(calls, |seed, len| {
            let mut values = sample::activations::<T>(seed, len);
            (values[0], values[1]) = (T::neg_zero(), [T::zero(), T::neg_zero()][seed as usize % 2]);
            if skips_nan {
                values[2 + (seed % world) as usize] = T::nan();
            }
            values
        })
    }
    let (mut group, ranks, len) = (group(rank)?, rank.world, rank.machine.scale(48, 48_000));
    for reduction in [Reduction::Sum, Reduction::Min, Reduction::Max] {
        for (builder, packets) in [
            (Builder::all_reduce(ranks, 1), &[Packet::Ll16][..]),
            (Builder::all_reduce_packets(ranks, 1), &[Packet::Ll16, Packet::Ll8]),
        ] {
            let calls: Vec<_> =
                packets.iter().map(|&packet| Call { len, packet, ..Call::default() }).collect();
            let mut script =
                Script::of(rank, &mut group, &Plan::new(builder.reduction(reduction))?, 4 * len)?;
            (script.outcome.reduction, script.buffer_use) = (reduction, BufferUse::Separate);
            script.run(&calls)?;
            script
                .run_with(&calls, |seed, len| bytemuck::cast_vec::<u32, i32>(random(seed, len)))?;
            floats::<f32>(&mut script, &calls, ranks as u64)?;
            floats::<f16>(&mut script, &calls, ranks as u64)?;
            floats::<bf16>(&mut script, &calls, ranks as u64)?;
        }
    }
    Ok(())
}

/// Each rounding shows the order of the sum. Ranks differ in their kind of packet.
fn many_senders(rank: &Rank) -> Result<()> {
    let (mut group, len) = (group(rank)?, rank.machine.scale(200, 50_000));
    let plan = Plan::new(Builder::all_reduce_packets(rank.world, 2).in_place(true))?;
    let call = |turn: usize| {
        let packet = [Packet::Ll16, Packet::Ll8][(turn + rank.index) % 2];
        Call { len, in_place: true, packet, shift: 0 }
    };
    Script::of(rank, &mut group, &plan, 2 * len)?
        .run_with(&[0, 1, 2].map(call), sample::activations::<bf16>)
}

/// The buffers are in unregistered memory at any address, and the calls are in place or not
/// regardless of the plan.
fn odd_sizes(rank: &Rank) -> Result<()> {
    let (mut group, (plans, root)) = (group(rank)?, all_built_ins(rank.world)?);
    let longest = rank.machine.scale(51, 100_001);
    let shapes = [
        (0, false, 0),
        (1, true, 2),
        (longest, false, 6),
        (longest, true, 0),
        (24, false, 0),
        (24, true, 0),
        (24, true, 2 * rank.index),
    ];
    for plan in plans {
        let has_parts =
            matches!(plan.collective(), Collective::ReduceScatter | Collective::AllToAll);
        let parts = if has_parts { rank.world } else { 1 };
        let calls = shapes.map(|(len, in_place, shift)| Call {
            len: parts * len,
            in_place,
            shift,
            ..Call::default()
        });
        let mut script = Script::of(rank, &mut group, &plan, 2 * parts * longest)?;
        (script.outcome.root, script.buffer_use, script.symmetric) =
            (root, BufferUse::Separate, false);
        script.run_with(&calls, sample::activations::<f16>)?;
    }
    Ok(())
}

/// A custom plan's chunks are padded separately, and the output that it does not store stays as it
/// was.
fn custom(rank: &Rank) -> Result<()> {
    let mut builder = Builder::new("last of three", Collective::Custom, 2, 2);
    for (own, peer) in [(0, 1), (1, 0)] {
        builder.block(own, 0).copy(Chunks::input(1..2), [Chunks::output(2..3).on(peer)]);
    }
    let (mut group, plan) = (group(rank)?, Plan::new(builder)?);
    let mut executor = group.executor(rank.bootstrap, &[plan], &ExecutorOptions::new(16))?;
    let input = rank.device.upload(&[1, 2, 3, 4].map(|value| value + 10 * rank.index as i32))?;
    let mut output = rank.device.upload(&[-1; 6])?;
    rank.host_barrier()?;
    group
        .execute(&mut executor, input.view([2, 2])?, output.view_mut([3, 2])?)
        .launch(&rank.stream)?;
    group.synchronize(&rank.stream)?;
    let (found, tens) = (output.read(&rank.stream)?, 10 - 10 * rank.index as i32);
    ensure!(found == [-1, -1, -1, -1, tens + 3, tens + 4], "the output is {found:?}");
    rank.host_barrier()
}

/// Each long message finds the stale flags of the last long one, which was a whole flag cycle ago.
pub fn wrap_flags(rank: &Rank, group: &mut warpweld::Group, plan: &Plan) -> Result<()> {
    let long = rank.machine.scale(1024, 1 << 16);
    let options = internals::wrapping_after(ExecutorOptions::new(long * rank.world), 4);
    let mut script = Script::new(rank, group, std::slice::from_ref(plan), &options)?;
    (script.buffer_use, script.delay) = (BufferUse::Separate, Duration::from_micros(200));
    script.run(
        &[long, long, 1, 1]
            .repeat(3)
            .into_iter()
            .map(|bytes| Call::fitting(plan, bytes))
            .collect::<Vec<_>>(),
    )
}

fn flag_wrap(rank: &Rank) -> Result<()> {
    wrap_flags(rank, &mut group(rank)?, &Plan::new(Builder::all_reduce_packets(rank.world, 3))?)
}

/// One executor has a plan of each kind, and alternates between them.
fn memory_and_packets(rank: &Rank) -> Result<()> {
    let (mut group, ranks, long) = (group(rank)?, rank.world, rank.machine.scale(3072, 3 << 20));
    let plans = [
        Plan::new(Builder::all_reduce_packets(ranks, 2).message_sizes(0..=1024))?,
        Plan::new(Builder::all_reduce(ranks, 2))?,
    ];
    let mut script = Script::new(rank, &mut group, &plans, &ExecutorOptions::new(long))?;
    script.delay = Duration::from_micros(100);
    let call = |bytes: usize| Call { len: bytes / 4, shift: 16 * rank.index, ..Call::default() };
    script.run(&[1024, long, 1024, 1028, 4].map(call))
}
