//! Tests of port channels, of the proxies that serve them, and of the messages between hosts.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use warpweld::plan::{Builder, Chunks, Collective, Plan};
use warpweld::{Bootstrap, Group, Messenger};

use super::script::{BufferUse, Call, Script, group, group_on, random};
use super::values::wrap_flags;
use crate::harness::files::FileBootstrap;
use crate::harness::{Machine, Rank, Test, refused};

const PATIENCE: Duration = Duration::from_secs(10);

pub fn tests() -> Vec<Test> {
    let not_forced_sm80 = |machine: Machine| !machine.forced_sm80;
    vec![
        Test::ranks("plans/ports", &[3], ports).only(not_forced_sm80),
        Test::threads("plans/two_executors", &[2], two_executors).only(not_forced_sm80),
        Test::threads("plans/idle_proxies", &[2], idle_proxies).only(not_forced_sm80),
        Test::threads("plans/failed_proxy", &[2], failed_proxy).only(not_forced_sm80),
        Test::ranks("plans/silent_sender", &[2], silent_sender)
            .only(|machine| machine.simulated && !machine.forced_sm80),
        Test::ranks("plans/two_hosts", &[4, 3], two_hosts).only(not_forced_sm80),
        Test::threads("plans/long_transfers", &[2], long_transfers).only(not_forced_sm80),
    ]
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

/// Each rank sends its input to the next as packets, which are forwarded once their flags have been
/// seen.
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

/// Covers more requests than the queue holds, packets, and replays that find the proxy asleep.
fn through_ports(rank: &Rank, group: &mut Group) -> Result<()> {
    let plan = port_ring(rank.world, 300)?;
    let (call, mut script) = (Call::fitting(&plan, 1), Script::of(rank, group, &plan, 1)?);
    script.run(&[Call { shift: 16 * rank.index, ..call }, Call { len: 7, ..call }])?;
    (script.buffer_use, script.start_delay) = (BufferUse::Replaying, Duration::from_millis(30));
    script.run(&[call; 2])?;
    drop(script);
    wrap_flags(rank, group, &packet_ring(rank.world)?)
}

fn ports(rank: &Rank) -> Result<()> {
    through_ports(rank, &mut group(rank)?)
}

/// Returns the CPU time of each proxy thread of this process, in hundredths of a second.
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

/// Idle proxies sleep, and end when their executors are dropped.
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
    rank.host_barrier()?;
    drop(script);
    rank.host_barrier()?;
    // A thread stays listed for a moment after it has been joined.
    std::thread::sleep(Duration::from_millis(50));
    ensure!(proxy_times()?.is_empty(), "a proxy has outlived its executor");
    Ok(())
}

/// After a timeout the caller may free its buffers, so the proxy ends though its executor lives.
fn failed_proxy(rank: &Rank) -> Result<()> {
    let options = Rank::options(64).timeout(Duration::from_millis(100));
    let (mut group, plan) = (rank.group_with(&options)?, port_ring(2, 1)?);
    let Script { group, mut executor, .. } = Script::of(rank, &mut group, &plan, 16)?;
    let (x, mut y) = (rank.device.zeros::<u32>(4)?, rank.device.zeros(4)?);
    rank.host_barrier()?;
    if rank.index == 0 {
        group.execute(&mut executor, x.view([4])?, y.view_mut([4])?).launch(&rank.stream)?;
        refused(group.synchronize(&rank.stream), &["for rank 1"])?;
        let start = Instant::now();
        while proxy_times()?.len() != 1 {
            ensure!(start.elapsed() < PATIENCE, "rank 1's proxy is not the only one left");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    rank.host_barrier()
}

fn next_message(messenger: &mut dyn Messenger) -> Result<(usize, Vec<u8>)> {
    let start = Instant::now();
    loop {
        if let Some(message) = messenger.receive().map_err(Error::from_boxed)? {
            return Ok(message);
        }
        ensure!(start.elapsed() < PATIENCE, "no message has come");
        std::thread::yield_now();
    }
}

/// A long message may need its sender to make progress, and `receive` must not block on that. The
/// ranks synchronise through files, because any call into MPI would make progress.
fn silent_sender(rank: &Rank) -> Result<()> {
    let mut messenger = rank.bootstrap.messenger().map_err(Error::from_boxed)?;
    let folder = tempfile::Builder::new().prefix("warpweld-").tempdir()?;
    let own_path = folder.path().to_string_lossy();
    let paths = String::from_utf8(rank.gather(own_path.as_bytes())?)?;
    let files = FileBootstrap::new(paths[..own_path.len()].as_ref(), rank.index, rank.world);
    let host_barrier = || files.all_gather(&[]).map_err(Error::from_boxed);
    let long = bytemuck::cast_slice(&random(rank.machine.seed, 1 << 18)).to_vec();

    if rank.index == 0 {
        messenger.send(1, long.clone()).map_err(Error::from_boxed)?;
    }
    host_barrier()?;
    let early =
        (0..1000).find_map(|_| (rank.index == 1).then(|| messenger.receive().transpose())?);
    host_barrier()?;
    if rank.index == 1 {
        let message = match early {
            Some(message) => message.map_err(Error::from_boxed)?,
            None => next_message(&mut *messenger)?,
        };
        ensure!(message == (0, long), "the message has changed on its way");
        messenger.send(0, Vec::new()).map_err(Error::from_boxed)?;
    } else if rank.index == 0 {
        ensure!(next_message(&mut *messenger)? == (1, Vec::new()), "the answer has changed");
    }
    rank.host_barrier()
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

/// Sends more pieces than may be in flight at once. On the simulator it sends two.
fn long_transfers(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (group_on(rank, &[0, 1])?, port_ring(2, 1)?);
    let bytes = rank.machine.scale(1 << 20, 40 << 20) + 16;
    let mut script = Script::of(rank, &mut group, &plan, bytes)?;
    script.buffer_use = BufferUse::Separate;
    script.run(&[Call::fitting(&plan, bytes)])
}

/// Each executor has its own flags, double buffers and proxy, however their calls alternate.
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
