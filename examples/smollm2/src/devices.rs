//! Turns `--device` into a device for each rank.

use std::ops::Range;
use std::str::FromStr;

use anyhow::{Result, bail};
use warpweld::{Device, Error, Simulator};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Auto,
    Cuda,
    Sim,
}

impl FromStr for Kind {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::Cuda),
            "sim" => Ok(Self::Sim),
            _ => bail!("--device is `{name}`, but must be auto, cuda or sim"),
        }
    }
}

/// A device for each of this process's ranks, which take the GPUs in turn.
pub fn open(kind: Kind, ranks: Range<usize>) -> Result<Vec<Device>> {
    match (kind != Kind::Sim).then(Device::cuda_count) {
        None => simulated(ranks),
        // Only the lack of a GPU: a broken one is an error.
        Some(Err(reason @ Error::NoGpu { .. })) if kind == Kind::Auto => {
            if ranks.start == 0 {
                crate::note(&format!("Taking the simulator: {reason}"));
            }
            simulated(ranks)
        }
        Some(count) => {
            let count = count?;
            let gpus = ranks.clone().take(count).map(|rank| Device::cuda(rank % count));
            let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
            Ok(gpus.into_iter().cycle().take(ranks.len()).collect())
        }
    }
}

fn simulated(ranks: Range<usize>) -> Result<Vec<Device>> {
    let simulator = Simulator::new(0)?;
    Ok(ranks.map(|_| simulator.device()).collect())
}

/// Threads that share a GPU wait for each other, so each one's stream needs a hardware queue of its
/// own. Launched processes would use up each other's queues under MPS. `main` calls this first.
pub fn widen_connections() {
    const VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
    if std::env::var_os(VARIABLE).is_none() && !crate::ranks::under_launcher() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(VARIABLE, "32") };
    }
}
