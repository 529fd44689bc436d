//! Starts our job and PyTorch's under MPS, and turns what they print into rows.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::case::{Residual, Work, sizes, works};
use super::mps::{self, Mps};
use crate::python;
use crate::report::Row;

const SCRIPT: &str = include_str!("../../symmetric_memory.py");
const WORLDS: [usize; 3] = [2, 4, 8];
pub fn measure(
    wanted: &dyn Fn(&str) -> bool,
    with_torch: bool,
    bandwidth: f64,
) -> Result<Vec<Row>> {
    let mut worlds = WORLDS.to_vec();
    worlds.retain(|world| wanted(&format!("all-reduce {world} processes")));
    if worlds.is_empty() {
        return Ok(Vec::new());
    }
    if !cfg!(feature = "mpi") || !mps::is_installed() {
        println!("ranks as processes are left out: they need MPI and nvidia-cuda-mps-control");
        return Ok(Vec::new());
    }
    let torch = if with_torch { python::torch_version("PyTorch's symmetric memory") } else { None };
    let mut rows = Vec::new();
    for world in worlds {
        // A peer that never finishes leaves its MPS server unusable, so each size of job gets a new one.
        let mps = Mps::start()?;
        let ours = output(mps.mpirun(world).arg(std::env::current_exe()?).arg("--as-rank"))?;
        let peer = torch.as_deref().map(|version| Peer::run(&mps, world, version)).transpose()?;
        let (mut times, mut sum_us) = (ours.lines(), 0.0);
        for (bytes, work) in sizes().flat_map(|bytes| works(bytes).map(move |work| (bytes, work))) {
            let ours_us = times.next().context("the ranks printed too little")?.parse()?;
            let mut row = row(world, bytes, work, ours_us, bandwidth);
            let sum_floor_us = 2.0 * (world * bytes) as f64 / bandwidth;
            match (work.residual, &peer) {
                (Some(_), _) => row.unfused_us = Some(sum_us + row.floor_us - sum_floor_us),
                (None, Some(peer)) if work.symmetric => peer.add_to(&mut row, bytes),
                _ => {}
            }
            if work.residual.is_none() {
                sum_us = ours_us;
            }
            row.print();
            rows.push(row);
        }
    }
    Ok(rows)
}

fn row(world: usize, bytes: usize, work: Work, ours_us: f64, bandwidth: f64) -> Row {
    let (residual_copies, residual) = match work.residual {
        None => (0, ""),
        Some(Residual::Sharded) => (1, ", sharded"),
        Some(Residual::Replicated) => (world, ", whole"),
    };
    // The names of cases stay as earlier runs have them: "ordinary" memory is unregistered, and a
    // "whole" residual is replicated.
    let memory = if work.symmetric { "symmetric" } else { "ordinary" };
    let family = if work.residual.is_some() { "fused" } else { "all-reduce" };
    let case = format!("{world} processes, {} KiB, {memory}{residual}", bytes >> 10);
    Row::new(family, case, ours_us, (2 * (world + residual_copies) * bytes) as f64 / bandwidth)
}

fn output(command: &mut Command) -> Result<String> {
    let done = command.stderr(Stdio::inherit()).output().context("cannot start mpirun")?;
    ensure!(done.status.success(), "{command:?} failed");
    Ok(String::from_utf8(done.stdout)?)
}

struct Peer<'a> {
    version: &'a str,
    /// The microseconds of a call, by algorithm and size.
    times: HashMap<(String, usize), f64>,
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
                row.peer = Some((format!("PyTorch {}", self.version), one.min(two)))
            }
            (Some(one), None) => {
                row.note = Some(format!("the peer's two-shot hangs; its one-shot takes {one:.1}"))
            }
            _ => row.note = Some("the peer did not finish".into()),
        }
    }
}
