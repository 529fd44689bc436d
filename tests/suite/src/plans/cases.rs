//! Tests of the situations in which other executors hang or return stale data.

use std::time::Duration;

use anyhow::{Result, ensure};
use warpweld::plan::{Builder, Chunks, Collective, ExecutorOptions, Plan};
use warpweld::{View, ViewMut, internals};
use warpweld_plan::program::{Action, Channel, Program};

use super::channels::step;
use super::ports::port_ring;
use super::samples::path;
use super::script::{
    BufferUse, CALLS_PER_WAIT, Call, Outcome, Script, address, copy, group, random,
};
use crate::harness::runner::on_threads;
use crate::harness::{Machine, Rank, Test};

/// The number of elements in each window of a long message that holds data.
const WINDOW: usize = 64;

pub fn tests() -> Vec<Test> {
    let not_forced_sm80 = |machine: Machine| !machine.forced_sm80;
    vec![
        Test::alone("plans/cases/late_ranks", late_ranks),
        Test::alone("plans/cases/one_sided_channels", one_sided_channels),
        Test::alone("plans/cases/changing_sizes", changing_sizes),
        Test::threads("plans/cases/beyond_the_tables", &[10], beyond_the_tables)
            .only(not_forced_sm80),
        Test::threads("plans/cases/beyond_4_gib", &[2], beyond_4_gib).only(not_forced_sm80),
        Test::threads("plans/cases/input_overwritten", &[2], input_overwritten)
            .only(not_forced_sm80),
        Test::threads("plans/cases/replays", &[3], replays),
        Test::threads("plans/cases/slices", &[4], slices).only(not_forced_sm80),
    ]
}

fn with_sample(
    machine: Machine,
    name: &str,
    bytes: usize,
    run: impl Fn(&Rank, &mut Script, &Plan) -> Result<()> + Sync,
) -> Result<()> {
    let plan = Plan::from_file(path(name)?)?;
    on_threads(machine, plan.ranks(), |rank| {
        run(rank, &mut Script::of(rank, &mut group(rank)?, &plan, bytes)?, &plan)
    })
}

/// The ranks start in reverse order, and the last to start is up to a second late.
fn late_ranks(machine: Machine) -> Result<()> {
    with_sample(machine, "current/send_recv_n4", 4096, |rank, script, plan| {
        script.start_delay =
            Duration::from_millis([machine.scale(300, 1000), 40, 20, 0][rank.index]);
        script.run(&[Call::fitting(plan, 4096); 3])
    })
}

fn one_sided_channels(machine: Machine) -> Result<()> {
    with_sample(machine, "classic/allgather_relay_packet_n4_x1", 1024, |_, script, plan| {
        (script.buffer_use, script.delay) = (BufferUse::Separate, Duration::from_micros(300));
        script.run(&[Call::fitting(plan, 1024); 8])
    })
}

fn changing_sizes(machine: Machine) -> Result<()> {
    let long = machine.scale(4 << 10, 1 << 20);
    with_sample(machine, "classic/upstream_allreduce_packet", 4 * long, |_, script, _| {
        script.delay = Duration::from_millis(1);
        script.run(&[long, 64, long, 96, 4 * long].map(|bytes| Call {
            len: bytes / 4,
            in_place: true,
            ..Call::default()
        }))
    })
}

/// Runs a plan that exceeds the fixed tables of MSCCL++'s executor. It has over a hundred ops and
/// 27 channels in a block, 9 peers in an op, and barrier 16.
fn beyond_the_tables(rank: &Rank) -> Result<()> {
    let ranks = rank.world;
    let mut program = Program::try_from(Builder::all_reduce(ranks, 2))?;
    let first = program.ranks[0].channels.len() as u32;
    for (own, part) in (0..).zip(&mut program.ranks) {
        for id in first..first + 18 {
            part.channels.push(Channel { peer: own ^ 1, peer_end: Some(id), is_port: false });
        }
        let ids: Vec<_> = (first..first + 18).collect();
        part.barriers = vec![2; 17];
        part.blocks[0].extend([Action::Signal(ids.clone()), Action::Wait(ids)].map(step));
        for steps in &mut part.blocks {
            steps.splice(2..2, (0..100).map(|turn| step(Action::Barrier(turn % 17))));
        }
    }
    let (mut group, plan) = (group(rank)?, internals::plan_of(program)?);
    Script::of(rank, &mut group, &plan, 2048)?.run(&[Call::fitting(&plan, 2048); 2])
}

/// Makes calls on symmetric buffers that are too long to compare whole. Three windows of the input
/// get new data right after each call, and the same windows of the output are saved.
fn long_calls(rank: &Rank, plan: &Plan, bytes: usize, calls: usize, shift: usize) -> Result<()> {
    let (mut group, stream, window_bytes) = (group(rank)?, &rank.stream, 4 * WINDOW);
    let options = ExecutorOptions::new(bytes);
    let mut executor = group.executor(rank.bootstrap, std::slice::from_ref(plan), &options)?;
    let apart = if plan.is_in_place() { 0 } else { bytes };
    let memory = group.symmetric_zeros::<u8>(rank.bootstrap, apart + bytes + 16)?;
    let input = address(&memory)? + shift as u64;
    let (output, windows) = (input + apart as u64, [0, bytes / 32 * 16 - 16, bytes - window_bytes]);
    let inputs: Vec<_> =
        (0..rank.world as u64).map(|rank| random(rank, 3 * WINDOW * (calls + 1))).collect();
    let (fresh, kept) =
        (rank.device.upload(&inputs[rank.index])?, rank.device.zeros::<u32>(3 * WINDOW * calls)?);
    let window_addresses = |log: u64, call: usize, buffer: u64| {
        let place = move |(index, offset)| {
            (log + ((3 * call + index) * window_bytes) as u64, buffer + offset as u64)
        };
        windows.into_iter().enumerate().map(place)
    };
    rank.host_barrier()?;
    for call in 0..=calls {
        // SAFETY: all ranges lie in buffers that outlive the last wait.
        unsafe {
            window_addresses(address(&fresh)?, call, input)
                .try_for_each(|(from, to)| copy(rank, to, from, window_bytes))?;
            if call == calls {
                break;
            }
            let (from, to) = (
                View::<u32, 1>::from_raw(input, [bytes / 4]),
                ViewMut::from_raw(output, [bytes / 4]),
            );
            group.execute(&mut executor, from, to).launch(stream)?;
            window_addresses(address(&kept)?, call, output)
                .try_for_each(|(to, from)| copy(rank, to, from, window_bytes))?;
        }
        if (call + 1) % CALLS_PER_WAIT == 0 {
            group.synchronize(stream)?;
        }
    }
    group.synchronize(stream)?;
    rank.host_barrier()?;
    let (found, expected) = (kept.read(stream)?, Outcome::of(plan).expected(&inputs, rank.index));
    let wrong = found.iter().zip(expected).position(|(found, expected)| *found != expected);
    ensure!(wrong.is_none(), "word {wrong:?} is wrong, of {} in each call", 3 * WINDOW);
    Ok(())
}

/// Moves more than 4 GiB as one chunk. Rank 1's buffer is not aligned, so it is staged too.
fn beyond_4_gib(rank: &Rank) -> Result<()> {
    let mut builder = Builder::new("one chunk", Collective::AllReduce, 2, 1).in_place(true);
    let blocks = rank.machine.scale(2, 16);
    for block in 0..blocks {
        let both = |chunks: Chunks| [chunks.on(0), chunks.on(1)];
        builder
            .block(0, block)
            .share(block, blocks)
            .reduce(both(Chunks::input(0..1)), both(Chunks::output(0..1)));
    }
    long_calls(
        rank,
        &Plan::new(builder)?,
        rank.machine.scale(16 << 10, 4 << 30) + 16,
        1,
        4 * rank.index,
    )
}

fn input_overwritten(rank: &Rank) -> Result<()> {
    let (bytes, calls) = rank.machine.scale((64 << 10, 10), (256 << 20, 200));
    long_calls(rank, &port_ring(2, 2)?, bytes, calls, 0)
}

fn replays(rank: &Rank) -> Result<()> {
    let (mut group, plan) = (group(rank)?, Plan::new(Builder::all_reduce_packets(rank.world, 2))?);
    let mut script = Script::of(rank, &mut group, &plan, 1024)?;
    script.buffer_use = BufferUse::Replaying;
    script.run(&vec![Call::fitting(&plan, 1024); rank.machine.scale(10, 1000)])
}

/// The input and the output lie in one allocation, at offsets that differ by rank and by call. The
/// executor has no staging buffers.
fn slices(rank: &Rank) -> Result<()> {
    let (mut group, ranks, bytes) = (group(rank)?, rank.world, rank.machine.scale(1024, 1 << 20));
    for builder in [Builder::all_reduce(ranks, 2), Builder::all_to_all(ranks, 2)] {
        let (plans, options) =
            ([Plan::new(builder)?], ExecutorOptions::new(bytes).staging_limit(0));
        let call = |turn| Call {
            shift: 48 * ((rank.index + turn) % rank.world),
            ..Call::fitting(&plans[0], bytes)
        };
        Script::new(rank, &mut group, &plans, &options)?.run(&[0, 1, 2].map(call))?;
    }
    Ok(())
}
