//! A million calls of all kinds give right results, and leak no memory.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::call::Call;
use super::script::{Script, largest_message};
use super::steps::Steps;
use crate::groups::foreign::free_bytes;
use crate::harness::image::Packing;
use crate::harness::{Rank, Test};

/// The bytes that the allocator may keep of the memory images that each round compares.
const HOST_SLACK: usize = 16 << 20;

pub fn tests() -> Vec<Test> {
    vec![Test::threads("endurance", &[3], endurance).only(|machine| !machine.forced_sm80)]
}

/// Two scripts take turns. Every round starts from NaN outputs, and has every byte checked.
fn endurance(rank: &Rank) -> Result<()> {
    let (lengths, total) = rank.machine.scale(([19, 20], 200), ([499, 500], 1_000_000));
    let (mut rng, all_steps) = (Rng::with_seed(rank.machine.seed), Steps::all());
    let mut draw = || {
        let shape = [rng.usize(1..6), [32, 64, 128, 33, 288][rng.usize(..5)]];
        Call::draw(&mut rng, shape, &all_steps)
    };
    let calls = lengths.map(|length| (0..length).map(|_| draw()).collect::<Vec<_>>());
    let mut group = rank.group(largest_message(&calls.concat()))?;
    let mut scripts = Vec::new();
    for calls in &calls {
        scripts.push(Script::new(rank, &mut group, calls, Packing::Guarded)?);
    }
    let (mut done, mut warm) = (0, None);
    for round in 0.. {
        scripts[round % 2].rewind()?;
        scripts[round % 2].run(&mut group).with_context(|| format!("after {done} calls"))?;
        done += lengths[round % 2];
        if done >= total / 10 && warm.is_none() {
            warm = Some(usage(rank)?);
        }
        if done >= total {
            break;
        }
    }
    let ((free_before, host_before), (free, host)) = (warm.context("too few calls")?, usage(rank)?);
    ensure!(free >= free_before, "free device memory went from {free_before:?} to {free:?} bytes");
    ensure!(
        host <= host_before + HOST_SLACK,
        "the process grew from {host_before} to {host} bytes"
    );
    Ok(())
}

/// Returns the device's free bytes, and this process's resident bytes.
fn usage(rank: &Rank) -> Result<(Option<usize>, usize)> {
    rank.host_barrier()?;
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    let pages: usize = pages.split_whitespace().nth(1).context("no resident size")?.parse()?;
    let usage = (free_bytes(&rank.device, &rank.stream)?, pages * rustix::param::page_size());
    rank.host_barrier().map(|()| usage)
}
