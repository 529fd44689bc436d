//! Programs that go wrong as an engine's would: with eager launches, and the default workspace.
//!
//! Ranks wait for each other before they free anything, because on one GPU a free would wait for a peer's kernel.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use warpweld::Algorithm::{Auto, LamportOneShot, LamportTwoShot, OneShot, TwoShot};
use warpweld::internals::{self, SimulatorConfig, read_unchecked};
use warpweld::plan::{Builder, Executor, ExecutorOptions, Plan};
use warpweld::{Algorithm, Buffer, Error, Group, GroupOptions, Stream};

use crate::harness::runner::on_devices;
use crate::harness::{Machine, Rank};

const ALGORITHMS: [Algorithm; 5] = [Auto, LamportOneShot, LamportTwoShot, OneShot, TwoShot];
/// A rank that waits this long fails its test, because its error is then not [`Error::OutOfStep`].
const TIMEOUT: Duration = Duration::from_secs(10);

fn group(rank: &Rank, [tokens, hidden]: [usize; 2]) -> Result<Group> {
    let options = rank.routed(GroupOptions::new::<f32>(tokens, hidden)).timeout(TIMEOUT);
    Ok(Group::new(&rank.device, rank.bootstrap, &options)?)
}

fn out_of_step<T: std::fmt::Debug>(outcome: Result<T, Error>) -> Result<()> {
    ensure!(matches!(outcome, Err(Error::OutOfStep { .. })), "it gave {outcome:?}");
    Ok(())
}

fn starts_with_nan(buffer: &Buffer<f32>, len: usize, stream: &Stream) -> Result<()> {
    let found = read_unchecked(buffer, stream)?[..len].iter().position(|value| !value.is_nan());
    ensure!(found.is_none(), "element {found:?} of {len} is a number");
    Ok(())
}

/// One rank has another shape, so that some of the packs that a warp polls never arrive. The longest
/// row is normalised by a cluster, and the largest messages go in several pieces. After each failure, a
/// new group works on the same device and stream.
pub fn other_shapes(rank: &Rank) -> Result<()> {
    const WORKSPACE: [usize; 2] = [1, 2048];
    let shapes = [
        [[1, 5], [1, 8]],
        [[1, 2048], [1, 16]],
        [[1, 64], [1, 8]],
        [[1, 8], [1, 512]],
        [[4, 512], [3, 512]],
        [[9, 512], [8, 512]],
        [[8, 512], [12, 512]],
    ];
    let (stream, gamma) = (&rank.stream, rank.device.upload(&[1f32; WORKSPACE[1]])?);
    let mut x = rank.device.zeros::<f32>(12 * 512)?;
    let cases = shapes.into_iter().flat_map(|pair| ALGORITHMS.map(|algorithm| (pair, algorithm)));
    for (turn, (pair, algorithm)) in cases.enumerate() {
        let mut group = group(rank, WORKSPACE)?;
        let mut sum = |x: &mut Buffer<f32>, shape @ [rows, columns]: [usize; 2], norm: bool| {
            let x = x.view_mut([x.len()])?.narrow(0, 0..rows * columns)?.reshape(shape)?;
            let gamma = gamma.view([WORKSPACE[1]])?.narrow(0, 0..columns)?;
            let call = group.all_reduce_in_place(x).algorithm(algorithm);
            if norm { call.rms_norm(gamma, 1e-6) } else { call }.launch(stream)
        };
        x.write(stream, &vec![1.0; x.len()]).context("the last group's error is still there")?;
        sum(&mut x, [1, 8], false)?;
        ensure!(x.read(stream)?[..8] == [rank.world as f32; 8], "a new group gave a wrong sum");
        rank.host_barrier()?;

        let shape = pair[usize::from(rank.index == turn % rank.world)];
        sum(&mut x, shape, turn % 2 == 1)?;
        let outcome = out_of_step(stream.synchronize())
            .and_then(|()| starts_with_nan(&x, shape[0] * shape[1], stream));
        rank.host_barrier()?;
        outcome.with_context(|| format!("{algorithm:?}, {pair:?}"))?;
    }
    rank.host_barrier()
}

/// The first rank has no tokens in the first of three calls, and the others have none in the third.
pub fn no_tokens(rank: &Rank) -> Result<()> {
    for algorithm in ALGORITHMS {
        let [x, y, z] = [1f32, 10.0, 100.0].map(|value| rank.device.upload(&[value; 8]));
        let (mut buffers, mut group) = ([x?, y?, z?], group(rank, [1, 8])?);
        let launched = buffers.iter_mut().enumerate().try_for_each(|(call, x)| {
            let tokens = usize::from(call != 2 * rank.index.min(1));
            let x = x.view_mut([1, 8])?.narrow(0, 0..tokens)?;
            group.all_reduce_in_place(x).algorithm(algorithm).launch(&rank.stream)
        });
        let (read, waited) = (buffers[1].read(&rank.stream), rank.stream.synchronize());
        rank.host_barrier()?;
        launched.or_else(|refusal| out_of_step::<()>(Err(refusal)))?;
        out_of_step(read).and(out_of_step(waited)).with_context(|| format!("{algorithm:?}"))?;
    }
    Ok(())
}

/// One rank sums integers and the other floats. The sizes match, so only the signature tells them apart.
pub fn integers_against_floats(rank: &Rank) -> Result<()> {
    for builder in [Builder::all_reduce_packets, Builder::all_reduce] {
        let (mut x, mut n) = (rank.device.upload(&[1f32; 8])?, rank.device.upload(&[1i32; 8])?);
        let (mut group, plans) = (group(rank, [1, 8])?, [Plan::new(builder(rank.world, 1))?]);
        let mut executor = group.executor(rank.bootstrap, &plans, &ExecutorOptions::new(32))?;
        match rank.index {
            0 => group.execute_in_place(&mut executor, n.view_mut([8])?).launch(&rank.stream),
            _ => group.execute_in_place(&mut executor, x.view_mut([8])?).launch(&rank.stream),
        }?;
        let outcome = out_of_step(group.synchronize(&rank.stream));
        rank.host_barrier().and(outcome)?;
    }
    Ok(())
}

/// Plans, collectives, empty calls and refusals share one count of handshakes, whose parity picks the
/// Lamport slot and the staging area. So each kind has to work after every other.
pub fn mixture(rank: &Rank) -> Result<()> {
    let plans = [Builder::all_reduce_packets(rank.world, 3), Builder::all_reduce(rank.world, 2)];
    // All calls are queued at once, and many more would fill the driver's queue and block the launch.
    mix(rank, plans, 120)
}

/// The plan has so many CTAs that they share copies of the count. Such a grid is resident only if each rank
/// has a GPU to itself.
pub fn mixture_with_a_large_grid(machine: Machine) -> Result<()> {
    let mut config = SimulatorConfig::default();
    (config.seed, config.multiprocessors) = (machine.seed, 132);
    let simulator = internals::simulator(config, false)?;
    on_devices(machine, &[simulator.device(), simulator.device()], |rank| {
        mix(rank, [Builder::all_reduce_packets(2, 513), Builder::all_reduce(2, 1)], 24)
    })
}

fn mix(rank: &Rank, builders: [Builder; 2], calls: usize) -> Result<()> {
    const COLUMNS: usize = 64;
    const ROWS: usize = 6;
    let initial = |call: usize| [(call + rank.index) as f32; ROWS * COLUMNS];
    let buffers = (0..calls).map(|call| rank.device.upload(&initial(call)));
    let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let (mut group, stream) = (group(rank, [rank.world, COLUMNS])?, &rank.stream);
    let mut executors = Vec::<Executor>::new();
    for builder in builders {
        let (plans, options) = ([Plan::new(builder)?], ExecutorOptions::new(4 * ROWS * COLUMNS));
        executors.push(group.executor(rank.bootstrap, &plans, &options)?);
    }
    let (mut random, mut summed) = (fastrand::Rng::with_seed(rank.machine.seed), Vec::new());
    for (call, buffer) in buffers.iter_mut().enumerate() {
        let mut rows = random.usize(..=ROWS);
        let x = buffer.view_mut([ROWS, COLUMNS])?.narrow(0, 0..rows)?;
        rank.delay_in_turn(call, Duration::from_micros(random.u64(..50)))?;
        match random.usize(..10) {
            kind @ 0..4 => group.execute_in_place(&mut executors[kind % 2], x).launch(stream)?,
            kind @ 4..8 => {
                group.all_reduce_in_place(x).algorithm(ALGORITHMS[kind - 3]).launch(stream)?;
            }
            8 => rows = group.barrier().launch(stream).map(|()| 0)?,
            _ => {
                if call % rank.world == rank.index {
                    ensure!(group.all_reduce(x.as_view()).launch(stream).is_err());
                    group.retry();
                }
                group.all_reduce_in_place(x).launch(stream)?;
            }
        }
        summed.push(rows * COLUMNS);
    }
    let found: Result<Vec<_>, _> = buffers.iter().map(|buffer| buffer.read(stream)).collect();
    rank.host_barrier()?;
    for (call, (found, len)) in found?.into_iter().zip(summed).enumerate() {
        let mut expected = initial(call);
        expected[..len].fill((0..rank.world).map(|peer| (call + peer) as f32).sum());
        ensure!(found == expected, "call {call} gave a wrong sum");
    }
    Ok(())
}
