//! What a call costs: bytes and round trips between ranks, and time on the host.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use warpweld::{DecodeScale, E4m3, Group, GroupOptions, QuantizedMut, ThreadBootstrap, bf16};

use super::ALGORITHMS;
use super::call::{Call, Steps, Type};
use super::script::Script;
use crate::harness::image::Packing;
use crate::harness::{Machine, Rank, Test, process};

pub const ROLE: &str = "time-launches";
const MOST_LAUNCH_NS: f64 = 1000.0;

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("traffic", &[2, 3, 8], traffic).only(|machine| machine.simulated),
        Test::alone("launch_cost", launch_cost)
            .only(|machine| !machine.simulated && !machine.forced_sm80),
    ]
}

fn traffic(rank: &Rank) -> Result<()> {
    let (world, peers) = (rank.world as u64, rank.world as u64 - 1);
    let mut group = rank.group(1 << 16)?;
    let counters = || rank.device.traffic().context("the device counts nothing");
    for (algorithm, round_trips) in ALGORITHMS.into_iter().zip([1, 2]) {
        let call = Call::new(Type::Bf16, [rank.world, 1024], algorithm, Steps::FUSED);
        let message = call.message_bytes() as u64;
        let least = match round_trips {
            1 => peers * message,
            _ => 2 * peers * (message / world + size_of::<u32>() as u64),
        };
        let (script, before) = (Script::new(rank, &[call], Packing::Guarded)?, counters()?);
        script.run(&mut group)?;
        let after = counters()?;
        let found = (
            after.remote_bytes_written - before.remote_bytes_written,
            after.remote_bytes_read - before.remote_bytes_read,
            after.round_trips - before.round_trips,
        );
        let expected = (least, 0, round_trips);
        ensure!(
            found == expected,
            "{algorithm:?} wrote, read and waited {found:?}, not {expected:?}"
        );
    }
    Ok(())
}

/// With the driver's launch made to return at once, what remains is the library's.
fn launch_cost(machine: Machine) -> Result<()> {
    let mut child = process::child(machine, ROLE)?;
    let printed = process::run(process::mock_driver(&mut child, "idle-launch")?)?.success()?;
    let nanoseconds: f64 = printed.trim().parse()?;
    println!("         a fused launch costs the host {nanoseconds:.0} ns beyond the driver's call");
    ensure!(nanoseconds <= MOST_LAUNCH_NS, "that is more than {MOST_LAUNCH_NS} ns");
    Ok(())
}

/// Prints the nanoseconds of the dearer algorithm, from making views to the end of `launch`.
pub fn time_launches(machine: Machine) -> Result<()> {
    const CALLS: u32 = 100_000;
    let (device, shape @ [tokens, hidden]) = (machine.device(0)?, [8, 8192]);
    let options = GroupOptions::new::<bf16>(tokens, hidden);
    let mut group = Group::new(&device, &ThreadBootstrap::create(1)?[0], &options)?;
    let (x, gamma) = (device.zeros::<bf16>(tokens * hidden)?, device.zeros(hidden)?);
    let (mut residual, mut codes) = (device.zeros(x.len())?, device.zeros::<E4m3>(x.len())?);
    let (mut scales, stream) = (device.zeros::<DecodeScale>(tokens)?, device.stream()?);
    let mut dearest = 0.0f64;
    for algorithm in ALGORITHMS {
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
        dearest = dearest.max(start.elapsed().as_nanos() as f64 / f64::from(CALLS));
    }
    ensure!(scales.read(&stream)?[0].0 == 0.0, "the mock driver let a kernel run");
    println!("{dearest}");
    Ok(())
}
