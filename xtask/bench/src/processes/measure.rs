//! Starts our job and PyTorch's under MPS, and turns what they print into rows.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use warpweld::Device;

use super::case::{
    FUSING, LEAST_UNREGISTERED, NCCL, ONLY_RATIOS, Residual, UNREGISTERED, Work, sizes, works,
};
use super::mps::{self, Mps};
use super::{nccl_rows, ranges};
use crate::python;
use crate::report::{Row, Table};
use crate::timing::Time;

const SCRIPT: &str = include_str!("../../symmetric_memory.py");
const WORLDS: [usize; 3] = [2, 4, 8];
/// With four ranks on one GPU, the job beside NCCL stalls.
const NCCL_WORLDS: [usize; 1] = [2];
/// The most that a row of [`UNREGISTERED`] and of [`FUSING`] may take, over what it is compared with.
const UNREGISTERED_TARGET: f64 = 1.8;
const FUSING_TARGET: f64 = 1.25;

pub fn measure(
    wanted: &dyn Fn(&str) -> bool,
    with_torch: bool,
    bandwidth: f64,
    table: &mut Table,
) -> Result<()> {
    let wants = |family: &str, world: usize| wanted(&format!("{family} {world} processes"));
    let mut worlds = WORLDS.to_vec();
    worlds.retain(|&world| {
        ["all-reduce", UNREGISTERED, FUSING].iter().any(|name| wants(name, world))
    });
    let beside_nccl = Vec::from_iter(NCCL_WORLDS.into_iter().filter(|&world| wants(NCCL, world)));
    if worlds.is_empty() && beside_nccl.is_empty() {
        return Ok(());
    }
    if !cfg!(feature = "mpi") || !mps::is_installed() {
        println!("ranks as processes are left out: they need MPI and nvidia-cuda-mps-control");
        return Ok(());
    }
    let with_torch = with_torch && worlds.iter().any(|&world| wants("all-reduce", world));
    let torch = if with_torch { python::torch_version("PyTorch's symmetric memory") } else { None };
    for world in worlds {
        // A peer that never finishes leaves its MPS server unusable, so each size of job gets a new one.
        let (mps, only_ratios) = (Mps::start()?, !wants("all-reduce", world));
        let mut job = mps.mpirun(world);
        job.envs(only_ratios.then_some((ONLY_RATIOS, "1")));
        let ours = output(job.arg(std::env::current_exe()?).arg("--as-rank"))?;
        let torch = torch.as_deref().filter(|_| !only_ratios);
        let peer = torch.map(|version| Peer::run(&mps, world, version)).transpose()?;
        // The last plain sums' times, on unregistered and on symmetric memory.
        let (mut times, mut sums_us, mut ratios) = (ours.lines(), [0.0; 2], Vec::new());
        for bytes in sizes() {
            for work in works(bytes, only_ratios) {
                let ours: Time = times.next().context("the ranks printed too little")?.parse()?;
                let mut row = row(world, bytes, work, ours, bandwidth);
                let sum_us = &mut sums_us[usize::from(work.symmetric)];
                if work.residual.is_some() {
                    let sum_floor_us = 2.0 * (world * bytes) as f64 / bandwidth;
                    row.unfused_us = Some(*sum_us + row.floor_us - sum_floor_us);
                } else {
                    *sum_us = ours.us;
                    peer.iter()
                        .filter(|_| work.symmetric)
                        .for_each(|peer| peer.add_to(&mut row, bytes));
                }
                ratios.extend(
                    ratio(&row, bytes, work, sums_us[1]).filter(|row| wants(row.family, world)),
                );
                if !only_ratios {
                    table.push(row);
                }
            }
        }
        ratios.sort_by_key(|row| row.family);
        for row in ratios {
            table.push(row);
        }
    }
    for world in beside_nccl {
        nccl_rows::measure(world, bandwidth, table)?;
    }
    Ok(())
}

/// The same time as a row of [`UNREGISTERED`] or [`FUSING`], if it belongs to one of them.
fn ratio(timed: &Row, bytes: usize, work: Work, symmetric_us: f64) -> Option<Row> {
    let verdict = |base_us: f64, target: f64| {
        let verb = if timed.ours.us <= target * base_us { "meets" } else { "misses" };
        format!("{verb} {target}x")
    };
    let row = |family| Row::new(family, timed.case.clone(), timed.ours, timed.floor_us);
    match work.residual {
        None if !work.symmetric && bytes >= LEAST_UNREGISTERED => {
            let (times, verdict) =
                (timed.ours.us / symmetric_us, verdict(symmetric_us, UNREGISTERED_TARGET));
            let note = format!("{times:.2}x the {symmetric_us:.2} on symmetric memory: {verdict}");
            Some(Row { note: Some(note), ..row(UNREGISTERED) })
        }
        Some(Residual::Sharded) => {
            let note = Some(verdict(timed.unfused_us?, FUSING_TARGET));
            Some(Row { unfused_us: timed.unfused_us, note, ..row(FUSING) })
        }
        _ => None,
    }
}

fn row(world: usize, bytes: usize, work: Work, ours: Time, bandwidth: f64) -> Row {
    let residual_copies = match work.residual {
        None => 0,
        Some(Residual::Sharded) => 1,
        Some(Residual::Replicated) => world,
    };
    let (family, case) = name(world, bytes, work);
    Row::new(family, case, ours, (2 * (world + residual_copies) * bytes) as f64 / bandwidth)
}

/// A row's family and case.
fn name(world: usize, bytes: usize, work: Work) -> (&'static str, String) {
    // The names of cases stay as earlier runs have them: "ordinary" memory is unregistered, and a
    // "whole" residual is replicated.
    let memory = if work.symmetric { "symmetric" } else { "ordinary" };
    let (family, residual) = match work.residual {
        None => ("all-reduce", ""),
        Some(Residual::Sharded) => ("fused", ", sharded"),
        Some(Residual::Replicated) => ("fused", ", whole"),
    };
    (family, format!("{world} processes, {} KiB, {memory}{residual}", bytes >> 10))
}

/// Times nothing, and marks a range for each row that is wanted.
pub fn mark_ranges(device: &Device, wanted: &dyn Fn(&str) -> bool) -> Result<()> {
    for (world, bytes) in WORLDS.into_iter().flat_map(|world| sizes().map(move |it| (world, it))) {
        for work in works(bytes, false) {
            let (family, case) = name(world, bytes, work);
            if wanted(&format!("{family} {case}")) {
                println!("a range with ranks as streams: {family} {case}");
                ranges::mark(device, world, bytes, work)?;
            }
        }
    }
    Ok(())
}

fn output(command: &mut Command) -> Result<String> {
    let done = command.stderr(Stdio::inherit()).output().context("cannot start mpirun")?;
    ensure!(done.status.success(), "{command:?} failed");
    Ok(String::from_utf8(done.stdout)?)
}

struct Peer<'a> {
    version: &'a str,
    /// The microseconds of a call, by algorithm and size.
    times: HashMap<(String, usize), Time>,
}

impl<'a> Peer<'a> {
    fn run(mps: &Mps, world: usize, version: &'a str) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let script = folder.path().join("symmetric_memory.py");
        std::fs::write(&script, SCRIPT)?;
        let mut job = mps.mpirun(world);
        job.arg("python3").arg(script).arg(folder.path().join("store"));
        let mut times = HashMap::new();
        for line in output(job.args(sizes().map(|bytes| bytes.to_string())))?.lines() {
            if let [algorithm, bytes, us] = line.split(' ').collect::<Vec<_>>()[..] {
                times.insert((algorithm.into(), bytes.parse()?), us.parse()?);
            }
        }
        Ok(Self { version, times })
    }

    /// Adds the peer's time to a row. A size counts only if both algorithms finished it: the other
    /// might have been the faster.
    fn add_to(&self, row: &mut Row, bytes: usize) {
        let time = |algorithm: &str| self.times.get(&(algorithm.into(), bytes)).copied();
        match (time("one-shot"), time("two-shot")) {
            (Some(one), Some(two)) => {
                row.peer = Some((
                    format!("PyTorch {}", self.version),
                    std::cmp::min_by(one, two, Time::order),
                ))
            }
            (Some(one), None) => {
                row.note =
                    Some(format!("the peer's two-shot hangs; its one-shot takes {:.1}", one.us))
            }
            _ => row.note = Some("the peer did not finish".into()),
        }
    }
}
