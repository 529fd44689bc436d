//! What a call costs: bytes and round trips between ranks, and time on the host.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot, TwoShotPull};
use warpweld::{
    Accumulation, Algorithm, DecodeScale, E4m3, Group, GroupOptions, QuantizedMut, ThreadBootstrap,
    bf16,
};

use super::call::{Call, Data, Type, Way};
use super::script::Script;
use super::steps::{Plain, Steps};
use crate::harness::image::Packing;
use crate::harness::{Machine, Rank, Test, process};

pub const ROLE: &str = "time-launches";
const MOST_LAUNCH_NS: f64 = 1000.0;
/// Each with the kernels of a fused call on ordinary memory.
const TIMED: [(Algorithm, f64); 4] =
    [(LamportOneShot, 1.0), (LamportTwoShot, 1.0), (OneShot, 2.0), (TwoShot, 3.0)];

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("traffic", &[2, 3, 8], traffic)
            .on_every_route()
            .only(|machine| machine.simulated),
        Test::alone("launch_cost", launch_cost)
            .only(|machine| !machine.simulated && !machine.forced_sm80),
    ]
}

const HIDDEN: usize = 1024;
const FLAG_BYTES: u64 = 4;

/// A call, and the least bytes stored to peers, bytes loaded from them, and exchanges in a row.
/// `docs/protocols.md` has this table.
fn least_traffic(
    world: u64,
    multicast: bool,
    load_reduce: bool,
) -> Vec<(Way, Steps, bool, [u64; 3])> {
    let (peers, shard) = (world - 1, 2 * HIDDEN as u64);
    let (message, barrier) = (world * shard, peers * FLAG_BYTES);
    // NVFP4 has half a byte for each element, and a byte for each 16.
    let codes = (HIDDEN / 2 + HIDDEN / 16) as u64;
    // How many times a rank sends what all are to get, and loads what it sums.
    let (sent, loaded) = (if multicast { 1 } else { peers }, if load_reduce { 1 } else { peers });
    // With the switch summing, an ordinary input is staged where it is, and not pushed.
    let staged = |[written, read, trips]: [u64; 3], pushed: u64, summed: u64| match load_reduce {
        true => [written, read + summed, trips + 1],
        false => [written + pushed, read, trips],
    };
    let scattered = |rest| staged(rest, peers * shard, shard);
    let (fused, sum, in_place) = (Steps::FUSED, Steps::SUM, Steps::IN_PLACE);
    let both = Steps { plain: Plain::Apart, ..Steps::SHARDED };
    let mut table = vec![
        (LamportOneShot.into(), fused, false, [sent * message + barrier, 0, 1]),
        (LamportTwoShot.into(), fused, false, [(peers + sent) * shard + barrier, 0, 2]),
        (Way::Deferred, fused, false, [(peers + sent) * shard + barrier, 0, 2]),
        (OneShot.into(), fused, false, staged([barrier, 0, 1], sent * message, message)),
        (OneShot.into(), fused, true, [2 * barrier, loaded * message, 3]),
        (TwoShot.into(), fused, false, scattered([sent * shard + 2 * barrier, 0, 2])),
        (TwoShot.into(), both, false, scattered([sent * shard + 2 * barrier, 0, 2])),
        (TwoShot.into(), Steps::SHARDED, false, scattered([sent * codes + 2 * barrier, 0, 2])),
        (TwoShot.into(), sum, true, [sent * shard + 2 * barrier, loaded * shard, 3]),
        (TwoShot.into(), in_place, true, [loaded * shard + 2 * barrier, loaded * shard, 3]),
        (Way::ReduceScatter, sum, false, scattered([barrier, 0, 1])),
        (Way::ReduceScatter, sum, true, [2 * barrier, loaded * shard, 3]),
        (Way::AllGather, sum, false, [sent * shard + barrier, 0, 1]),
        (Way::AllGather, sum, true, [sent * shard + 2 * barrier, 0, 2]),
        (Way::Barrier, sum, false, [barrier, 0, 1]),
        (TwoShotPull.into(), in_place, true, [3 * barrier, 2 * peers * shard, 5]),
    ];
    table.push(match multicast {
        true => (TwoShot.into(), fused, true, [shard + 2 * barrier, loaded * shard, 3]),
        false => (TwoShot.into(), fused, true, [2 * barrier, 2 * peers * shard, 4]),
    });
    if !load_reduce {
        table.push((
            TwoShotPull.into(),
            sum,
            false,
            [peers * shard + 2 * barrier, peers * shard, 3],
        ));
    }
    table
}

fn traffic(rank: &Rank) -> Result<()> {
    let (multicast, options) = (rank.machine.multicast, rank.routed(Rank::options(1 << 18)));
    let counters = || {
        let traffic = rank.device.traffic().context("the device counts nothing")?;
        anyhow::Ok([
            traffic.remote_bytes_written,
            traffic.remote_bytes_read,
            traffic.round_trips.into(),
        ])
    };
    let groups = [(options.clone(), false), (options.load_reduce(Accumulation::F32), multicast)];
    for (options, load_reduce) in groups {
        let mut group = rank.group_with(&options)?;
        for (way, steps, symmetric, least) in
            least_traffic(rank.world as u64, multicast, load_reduce)
        {
            let call = Call::new(Type::Bf16, [rank.world, HIDDEN], way, steps).symmetric(symmetric);
            let script =
                Script::new(rank, &mut group, &[call.with(Data::Integers(1))], Packing::Guarded)?;
            let before = counters()?;
            script.run(&mut group)?;
            let after = counters()?;
            let found = [0, 1, 2].map(|counter| after[counter] - before[counter]);
            ensure!(found == least, "{call:?} wrote, read and waited {found:?}, not {least:?}");
        }
    }
    Ok(())
}

/// With the driver's launch made to return at once, what remains is the library's.
fn launch_cost(machine: Machine) -> Result<()> {
    let mut child = process::child(machine, ROLE)?;
    let printed = process::run(process::mock_driver(&mut child, "idle-launch")?)?.success()?;
    ensure!(printed.lines().count() == TIMED.len(), "it printed: {printed}");
    for (line, (algorithm, kernels)) in printed.lines().zip(TIMED) {
        let nanoseconds: f64 = line.parse()?;
        println!(
            "         {algorithm:?}: {nanoseconds:.0} ns beyond {kernels} of the driver's launches"
        );
        ensure!(
            nanoseconds / kernels <= MOST_LAUNCH_NS,
            "that is over {MOST_LAUNCH_NS} ns for each"
        );
    }
    Ok(())
}

/// Prints each algorithm's nanoseconds, from making views to the end of `launch`.
pub fn time_launches(machine: Machine) -> Result<()> {
    const CALLS: u32 = 100_000;
    let (device, shape @ [tokens, hidden]) = (machine.device(0)?, [8, 8192]);
    let options = GroupOptions::new::<bf16>(tokens, hidden);
    let mut group = Group::new(&device, &ThreadBootstrap::create(1)?[0], &options)?;
    let (x, gamma) = (device.zeros::<bf16>(tokens * hidden)?, device.zeros(hidden)?);
    let (mut residual, mut codes) = (device.zeros(x.len())?, device.zeros::<E4m3>(x.len())?);
    let (mut scales, stream) = (device.zeros::<DecodeScale>(tokens)?, device.stream()?);
    for (algorithm, _) in TIMED {
        let start = Instant::now();
        for _ in 0..CALLS {
            group
                .all_reduce(x.view(shape)?)
                .add_residual(residual.view_mut(shape)?)
                .rms_norm(gamma.view([hidden])?, 1e-6)
                .quantize(QuantizedMut::fp8_per_token(
                    codes.view_mut(shape)?,
                    scales.view_mut([tokens])?,
                ))
                .algorithm(algorithm)
                .launch(&stream)?;
        }
        println!("{}", start.elapsed().as_nanos() as f64 / f64::from(CALLS));
    }
    ensure!(scales.read(&stream)?[0].0 == 0.0, "the mock driver let a kernel run");
    Ok(())
}
