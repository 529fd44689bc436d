//! Switch and port channels, hosts, pipelines, and packets that order plain data.

use std::time::Duration;

use anyhow::{Result, ensure};
use warpweld::plan::{Builder, Chunks, Collective, Plan};
use warpweld::{bf16, f16, internals};
use warpweld_plan::program::{Action, Move, Owner, Pipeline, Program, Run, Step};
use warpweld_reference::Storage;

use super::script::{Call, Manner, Script, group, group_on, random};
use super::values::wrap_flags;
use crate::harness::{Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("plans/switch", &[3], switch).on_every_route(),
        Test::threads("plans/pipelines", &[3], pipelines),
        Test::threads("plans/packets_as_signals", &[2], packets_as_signals),
        Test::ranks("plans/ports", &[3], ports).only(|machine| !machine.forced_sm80),
        Test::threads("plans/two_executors", &[2], two_executors)
            .only(|machine| !machine.forced_sm80),
        Test::threads("plans/idle_proxies", &[2], idle_proxies)
            .only(|machine| !machine.forced_sm80),
        Test::ranks("plans/two_hosts", &[4, 3], two_hosts).only(|machine| !machine.forced_sm80),
        Test::threads("plans/long_transfers", &[2], long_transfers)
            .only(|machine| !machine.forced_sm80),
    ]
}

pub fn step(action: Action) -> Step {
    Step { action, name: "test", op: Some(0) }
}

pub fn blocks_of(program: &mut Program) -> impl Iterator<Item = &mut Vec<Step>> {
    program.ranks.iter_mut().flat_map(|rank| &mut rank.blocks)
}

/// A built-in plan in which each list of every rank's run has become one run of a switch group.
fn switched(builder: Builder) -> Result<Plan> {
    let mut program = Program::try_from(builder)?;
    let ranks = program.ranks.len();
    program.groups = vec![(0..ranks as u32).collect()];
    for step in blocks_of(&mut program).flatten() {
        let Action::Move(Move { sources, destinations, .. }) = &mut step.action else { continue };
        for runs in [sources, destinations].into_iter().filter(|runs| runs.len() > 1) {
            *runs = vec![Run { owner: Owner::Group(0), ..runs[0] }];
        }
    }
    Ok(internals::plan_of(program)?)
}

/// Small integers, whose sums are exact in any order.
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
        for plan in [switched(builder.clone())?, switched(builder.in_place(true))?] {
            let mut script = Script::of(rank, &mut group, &plan, bytes)?;
            let call = Call::fitting(&plan, bytes);
            let moved = || {
                rank.device.traffic().map(|all| all.remote_bytes_read + all.remote_bytes_written)
            };
            let before = moved();
            script.run_with(&[call], exact::<f32>)?;
            let between = moved();
            // At different places no multicast address fits all ranks.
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

/// A ring in which two blocks fill scratch, and a third forwards each round that both have released.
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

/// Only a packet says that the plain data before it has arrived.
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

/// Each rank sends its input to the next on a port channel, with a request for each chunk.
pub fn port_ring(ranks: usize, chunks: usize) -> Result<Plan> {
    let hosts: Vec<_> = (0..ranks).collect();
    let mut builder = Builder::across_hosts("port ring", Collective::SendReceive, &hosts, chunks);
    for rank in 0..ranks {
        for chunk in (0..chunks).map(|chunk| chunk..chunk + 1) {
            builder
                .block(rank, 0)
                .copy(Chunks::input(chunk.clone()), [Chunks::output(chunk).on((rank + 1) % ranks)]);
        }
    }
    Ok(Plan::new(builder)?)
}

/// The same by packets, which are forwarded once their flags have been seen.
fn packet_ring(ranks: usize) -> Result<Plan> {
    let hosts: Vec<_> = (0..ranks).collect();
    let mut builder = Builder::across_hosts("packet ring", Collective::SendReceive, &hosts, 1);
    for rank in 0..ranks {
        builder
            .block(rank, 0)
            .copy(Chunks::packets(0..1), [Chunks::packets(1..2).on((rank + 1) % ranks)]);
        builder
            .block(rank, 1)
            .copy(Chunks::input(0..1), [Chunks::packets(0..1)])
            .copy(Chunks::packets(1..2), [Chunks::output(0..1)]);
    }
    Ok(Plan::new(builder)?)
}

/// More requests than the queue holds, packets, and replays that find the proxy asleep.
fn through_ports(rank: &Rank, group: &mut warpweld::Group) -> Result<()> {
    let plan = port_ring(rank.world, 300)?;
    let (call, mut script) = (Call::fitting(&plan, 1), Script::of(rank, group, &plan, 1)?);
    script.run(&[Call { shift: 16 * rank.index, ..call }, Call { len: 7, ..call }])?;
    (script.manner, script.lateness) = (Manner::Replaying, Duration::from_millis(30));
    script.run(&[call; 2])?;
    drop(script);
    wrap_flags(rank, group, &packet_ring(rank.world)?)
}

fn ports(rank: &Rank) -> Result<()> {
    through_ports(rank, &mut group(rank)?)
}

/// For each proxy thread of this process, the hundredths of a second that it has run.
fn proxy_times() -> Result<Vec<u64>> {
    let mut times = Vec::new();
    for task in std::fs::read_dir("/proc/self/task")? {
        let status = std::fs::read_to_string(task?.path().join("stat")).unwrap_or_default();
        if let Some((_, fields)) = status.split_once("(warpweld-proxy) ") {
            let user_and_system = fields.split(' ').skip(11).take(2).map(str::parse::<u64>);
            times.push(user_and_system.sum::<Result<_, _>>()?);
        }
    }
    Ok(times)
}

/// They sleep, and end with their executors.
fn idle_proxies(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (group_on(rank, &[0, 1])?, port_ring(2, 1)?);
    let mut script = Script::of(rank, &mut group, &plan, 16)?;
    script.run(&[Call::fitting(&plan, 16)])?;
    let before: u64 = proxy_times()?.iter().sum();
    std::thread::sleep(Duration::from_millis(400));
    let after = proxy_times()?;
    ensure!(
        after.len() == 2 && after.iter().sum::<u64>() < before + 20,
        "they have run for {after:?}, from {before}"
    );
    rank.meet()?;
    drop(script);
    rank.meet()?;
    // A thread that has been joined is listed a moment longer.
    std::thread::sleep(Duration::from_millis(50));
    ensure!(proxy_times()?.is_empty(), "a proxy has outlived its executor");
    Ok(())
}

fn two_hosts(rank: &Rank) -> Result<()> {
    let hosts: Vec<_> = (0..rank.world).map(|rank| rank % 2).collect();
    let (mut group, bytes) = (group_on(rank, &hosts)?, rank.machine.scale(1000, 5 << 20));
    ensure!(group.sharing().is_none(), "the ranks share memory");
    let plan = Plan::new(Builder::all_reduce_across_hosts(&hosts, 2))?;
    let calls = [bytes / 4, 3, bytes / 8].map(|len| Call { len, ..Call::default() });
    Script::of(rank, &mut group, &plan, bytes)?.run(&calls)?;
    through_ports(rank, &mut group)
}

/// More pieces than may be on their way at once, or on the simulator more than one.
fn long_transfers(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (group_on(rank, &[0, 1])?, port_ring(2, 1)?);
    let bytes = rank.machine.scale(1 << 20, 40 << 20) + 16;
    let mut script = Script::of(rank, &mut group, &plan, bytes)?;
    script.manner = Manner::Apart;
    script.run(&[Call::fitting(&plan, bytes)])
}

/// Each has flags, halves and a proxy of its own, however their calls alternate.
fn two_executors(rank: &Rank) -> Result<()> {
    let (mut group, ranks) = (group(rank)?, rank.world);
    for plan in [Plan::new(Builder::all_reduce_packets(ranks, 2))?, port_ring(ranks, 2)?] {
        let mut other = Script::of(rank, &mut group, &plan, 1024)?.executor;
        let mut script = Script::of(rank, &mut group, &plan, 1024)?;
        for calls in [1, 1, 2, 3, 1] {
            script.run(&vec![Call::fitting(&plan, 1024); calls])?;
            std::mem::swap(&mut script.executor, &mut other);
        }
    }
    Ok(())
}
