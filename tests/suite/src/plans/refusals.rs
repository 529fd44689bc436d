//! Tests of what an executor refuses, and of what happens when one rank fails the others.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use warpweld::plan::{Builder, Chunks, Collective, ExecutorOptions, Flaw, Plan};
use warpweld::{Bootstrap, BootstrapError, Error, Group, StreamRef, internals};

use super::ports::port_ring;
use super::script::{Call, Script, group, group_on};
use crate::harness::{Machine, Rank, Test, refused};

const DEADLINE: Duration = Duration::from_millis(100);

pub fn tests() -> Vec<Test> {
    let not_forced_sm80 = |machine: Machine| !machine.forced_sm80;
    vec![
        Test::threads("plans/refused_executors", &[2], executors).only(not_forced_sm80),
        Test::threads("plans/refused_calls", &[2], calls).only(not_forced_sm80),
        Test::threads("plans/refused_everywhere", &[2], everywhere).only(not_forced_sm80),
        Test::threads("plans/second_stream", &[2], second_stream).only(not_forced_sm80),
        Test::threads("plans/deadlines", &[2], deadlines),
        Test::threads("plans/out_of_step", &[2], out_of_step).only(not_forced_sm80),
    ]
}

/// An engine's bootstrap that can gather, but has no messenger.
struct NoMessenger<'a>(&'a dyn Bootstrap);

impl Bootstrap for NoMessenger<'_> {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        self.0.all_gather(bytes)
    }
}

fn executors(rank: &Rank) -> Result<()> {
    let (mut group, options) = (group(rank)?, ExecutorOptions::new(1024));
    let mut refuses = |builders: Vec<Builder>, options: &ExecutorOptions, words: &[&str]| {
        let plans: Vec<_> = builders.into_iter().map(Plan::new).collect::<Result<_, _>>()?;
        refused(group.executor(rank.bootstrap, &plans, options), words)
    };
    let usual = || Builder::all_reduce(2, 2);
    // The ranks' plans have the same name, but different content.
    refuses(vec![Builder::all_reduce(2, 1 + rank.index)], &options, &["disagree about the plans"])?;
    refuses(
        vec![usual()],
        &ExecutorOptions::new(1 + rank.index),
        &["disagree about the executor's options"],
    )?;
    refuses(vec![], &options, &["0 plans"])?;
    refuses(vec![Builder::all_reduce(3, 1)], &options, &["3 ranks", "the group has 2"])?;
    refuses(vec![usual(), Builder::all_gather(2, 1)], &options, &["allreduce", "allgather"])?;
    refuses(vec![usual()], &ExecutorOptions::new(usize::MAX), &["max_message_bytes", "TiB"])?;
    if rank.machine.simulated {
        refuses(
            vec![Builder::all_reduce_packets(2, 129)],
            &options,
            &["129 blocks", "resident", "room for 128"],
        )?;
    }
    let plans = [Plan::new(usual())?];
    Script::new(rank, &mut group, &plans, &options)?.run(&[Call::fitting(&plans[0], 1024)])?;
    let (all, none) =
        (ExecutorOptions::new(64 << 20), ExecutorOptions::new(64 << 20).staging_limit(0));
    let staging = all.workspace_bytes(&plans)? - none.workspace_bytes(&plans)?;
    ensure!(staging == 128 << 20, "staging takes {staging} bytes");

    let capped = rank.routed(Rank::options(64)).max_blocks(1 + rank.index);
    let mut capped = Group::new(&rank.device, rank.bootstrap, &capped)?;
    refused(
        capped.executor(rank.bootstrap, &plans, &options),
        &["rank 0", "2 blocks", "resident"],
    )?;
    let mut apart = group_on(rank, &[0, 1])?;
    refused(apart.executor(rank.bootstrap, &plans, &options), &["ranks 0 and 1", "port channel"])?;
    refused(
        apart.executor(&NoMessenger(rank.bootstrap), &[port_ring(2, 1)?], &options),
        &["Bootstrap::messenger"],
    )?;
    rank.host_barrier()
}

fn calls(rank: &Rank) -> Result<()> {
    let (mut group, mut other, stream) = (group(rank)?, group(rank)?, &rank.stream);
    let plans = [Plan::new(Builder::reduce_scatter(2, 1).message_sizes(32..=4096))?];
    let mut script =
        Script::new(rank, &mut group, &plans, &ExecutorOptions::new(1024).staging_limit(256))?;
    let (x, mut y, second) =
        (rank.device.zeros::<u32>(512)?, rank.device.upload(&[7u32; 512])?, rank.device.stream()?);
    let Script { group, executor, .. } = &mut script;
    for (input, output, words) in [
        (0..512, 256, &["2048 bytes", "ExecutorOptions::new(2048)"][..]),
        (0..4, 2, &["16 bytes", "32..=4096"]),
        (0..9, 4, &["9 elements", "2 equal parts"]),
        (0..16, 16, &["`output`", "[16]", "[8]"]),
        (0..128, 64, &["staging_limit", "symmetric buffers"]),
        (1..129, 64, &["staging_limit", "multiples of 16"]),
        (0..130, 65, &["staging_limit", "input_multiple"]),
    ] {
        let (input, output) =
            (x.view([512])?.narrow(0, input)?, y.view_mut([512])?.narrow(0, 0..output)?);
        refused(group.execute(executor, input, output).launch(stream), words)?;
    }
    let columns = y.view_mut([32, 16])?.narrow(1, 0..2)?;
    refused(group.execute_in_place(executor, columns).launch(stream), &["`buffer`", "contiguous"])?;
    let buffer = y.view_mut([512])?.narrow(0, 0..16)?;
    refused(other.execute_in_place(executor, buffer).launch(stream), &["another group"])?;
    ensure!(y.read(stream)? == [7; 512], "a refused call has written");

    rank.host_barrier()?;
    let mut buffer = y.view_mut([512])?.narrow(0, 0..16)?;
    group.execute_in_place(executor, buffer.reborrow()).launch(&second)?;
    group.execute_in_place(executor, buffer).launch(stream)?;
    group.synchronize(stream)?;
    script.run(&[Call::fitting(&plans[0], 1024)])
}

/// Plans and the other collectives of a group never overlap, whichever comes first. After a call on
/// a borrowed stream the library cannot order them, and refuses.
fn second_stream(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (rank.group(64)?, Plan::new(Builder::all_reduce(2, 1))?);
    let mut executor = group.executor(rank.bootstrap, &[plan], &ExecutorOptions::new(64))?;
    let (x, mut y) = (rank.device.upload(&[1f32; 16])?, rank.device.zeros(16)?);
    let second = rank.device.stream()?;
    let mut sum = |group: &mut Group, by_plan, stream: StreamRef| match by_plan {
        true => group.execute(&mut executor, x.view([16])?, y.view_mut([16])?).launch(stream),
        false => group.all_reduce(x.view([1, 16])?).output(y.view_mut([1, 16])?).launch(stream),
    };
    rank.host_barrier()?;
    for (by_plan, first, other) in [(true, &rank.stream, &second), (false, &second, &rank.stream)] {
        rank.delay_in_turn(0, Duration::from_millis(20))?;
        sum(&mut group, by_plan, first.into())?;
        // SAFETY: the stream is live, and is waited for before another stream takes a call.
        let borrowed = unsafe { StreamRef::from_raw(other.as_raw()) };
        sum(&mut group, !by_plan, borrowed)?;
        refused(sum(&mut group, by_plan, first.into()), &["another stream"])?;
        group.synchronize(borrowed)?;
    }
    rank.host_barrier()?;
    ensure!(y.read(&rank.stream)? == [2.0; 16], "the sum is wrong");
    Ok(())
}

/// Rank 1 never calls. Rank 0 calls three times, and waits only once.
fn deadlines(rank: &Rank) -> Result<()> {
    let op = "the added exchange of signatures";
    let beside_the_tag = ["op 1 (reduce)", "the added exchange of addresses"];
    for (plan, hosts) in [
        (Plan::new(Builder::all_reduce_packets(2, 1))?, [0, 0]),
        (Plan::new(Builder::all_reduce(2, 1))?, [0, 0]),
        (port_ring(2, 1)?, [0, 1]),
    ] {
        let options =
            internals::on_host(Rank::options(64).timeout(DEADLINE), &hosts[rank.index].to_string());
        let mut group = Group::new(&rank.device, rank.bootstrap, &options)?;
        let mut executor = group.executor(rank.bootstrap, &[plan], &ExecutorOptions::new(64))?;
        let (x, mut y) = (rank.device.zeros::<f32>(16)?, rank.device.zeros(16)?);
        rank.host_barrier()?;
        if rank.index == 0 {
            let calls = rank.stream.capture(|| {
                (0..3).try_for_each(|_| {
                    group
                        .execute(&mut executor, x.view([16])?, y.view_mut([16])?)
                        .launch(&rank.stream)
                })
            })?;
            let start = Instant::now();
            // SAFETY: the buffers, the executor and the group outlive the wait below.
            unsafe { calls.launch(&rank.stream) }?;
            // The tag is awaited side by side with the packets or the addresses, so either deadline may
            // pass first.
            let op = match group.synchronize(&rank.stream) {
                Err(Error::PlanTimeout {
                    rank: 0, block: 0, op: found, awaited: Some(1), ..
                }) if found == op || hosts == [0, 0] && beside_the_tag.contains(&&*found) => found,
                other => bail!("{executor:?} ended with {other:?}"),
            };
            ensure!(
                (DEADLINE..50 * DEADLINE).contains(&start.elapsed()),
                "it took {:?}",
                start.elapsed()
            );
            let words = ["rank 0, block 0", &op, "for rank 1"];
            refused(
                group.execute(&mut executor, x.view([16])?, y.view_mut([16])?).launch(&rank.stream),
                &words,
            )?;
            drop(executor);
            refused(group.check(), &words)?;
            if group.sharing().is_some() {
                refused(
                    group
                        .all_reduce(x.view([1, 16])?)
                        .output(y.view_mut([1, 16])?)
                        .launch(&rank.stream),
                    &words,
                )?;
            }
        }
        rank.host_barrier()?;
    }
    Ok(())
}

/// The ranks disagree about the size, and neither touches the other's buffer.
fn out_of_step(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (group(rank)?, Plan::new(Builder::all_reduce(2, 1).in_place(true))?);
    let mut executor = group.executor(rank.bootstrap, &[plan], &ExecutorOptions::new(1024))?;
    let mut x = group.symmetric_zeros::<u32>(rank.bootstrap, 256)?;
    x.write(&rank.stream, &[1; 256])?;
    rank.host_barrier()?;
    let buffer = x.view_mut([256])?.narrow(0, 0..128 << rank.index)?;
    group.execute_in_place(&mut executor, buffer).launch(&rank.stream)?;
    refused(group.synchronize(&rank.stream), &["made different calls"])?;
    rank.host_barrier()?;
    let found = internals::read_unchecked(&x, &rank.stream)?;
    let (own, beside) = found.split_at(128 << rank.index);
    ensure!(own.iter().all(|&word| word == u32::MAX), "the output does not show the failure");
    ensure!(beside.iter().all(|&word| word == 1), "the peer has written beside the buffer");
    Ok(())
}

/// Between hosts, the staging limit also applies to a rank that stages nothing, or it would store
/// beyond its peer's staging buffer.
fn everywhere(rank: &Rank) -> Result<()> {
    let mut builder = Builder::across_hosts("push", Collective::Broadcast, &[0, 1], 1);
    builder.block(0, 0).copy(Chunks::input(0..1), [0, 1].map(|peer| Chunks::output(0..1).on(peer)));
    let (mut group, options) =
        (group_on(rank, &[0, 1])?, ExecutorOptions::new(1024).staging_limit(256));
    let mut executor = group.executor(rank.bootstrap, &[Plan::new(builder)?], &options)?;
    let (x, mut y) = (rank.device.zeros::<u32>(256)?, rank.device.zeros::<u32>(256)?);
    let call = group.execute(&mut executor, x.view([256])?, y.view_mut([256])?);
    refused(call.launch(&rank.stream), &["staging_limit"])?;
    let missing = Plan::from_file("");
    ensure!(matches!(missing, Err(Error::Plan { kind: Flaw::Unreadable, .. })), "{missing:?}");
    rank.host_barrier()
}
