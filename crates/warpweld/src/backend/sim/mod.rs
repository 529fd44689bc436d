//! The CPU simulator as a device.

mod gpu;
mod share;

use std::sync::Arc;
use std::time::Duration;

use warpweld_sim as sim;

use super::unique_number;
use crate::device::DeviceId;
use crate::{Device, DeviceInfo, Target};
use crate::{Error, Result};
use gpu::SimulatedGpu;

const HOPPER_SHARED_BYTES: u32 = 227 << 10;

/// A machine of small, simulated GPUs that runs the real kernels on one CPU core.
///
/// Every access is checked for bounds and alignment, and a deadlock is reported with who waits for
/// what. Ranks may share a simulator, or have one each, in one process or several.
///
/// A fault stops the whole simulator, as one on a GPU ends its context: every later call repeats the
/// report, so nothing that the stopped kernels left can pass for a result.
#[derive(Clone)]
pub struct Simulator {
    machine: sim::Machine,
    address_space: u128,
    multicast: bool,
}

impl Simulator {
    /// The seed decides the order in which threads run. Results do not depend on it.
    pub fn new(seed: u64) -> Result<Self> {
        Self::from_config(seeded(seed), false)
    }

    /// As [`Self::new`], with GPUs that have multicast.
    pub fn with_multicast(seed: u64) -> Result<Self> {
        Self::from_config(seeded(seed), true)
    }

    pub(crate) fn from_config(mut config: sim::Config, multicast: bool) -> Result<Self> {
        // The library's own waits all have deadlines.
        config.patience = Duration::MAX;
        let machine = sim::Machine::new(config).map_err(failure)?;
        Ok(Self { machine, address_space: unique_number(), multicast })
    }

    /// Adds a GPU that runs `sm_90` code. [`Device::with_target`] makes it run any other.
    pub fn device(&self) -> Device {
        let info = DeviceInfo {
            name: "CPU simulator".into(),
            simulated: true,
            capability: Target::Sm100a.capability(),
            target: Target::Sm90,
            multiprocessors: self.machine.config().multiprocessors,
            shared_bytes: HOPPER_SHARED_BYTES,
            driver_version: None,
            peers: Vec::new(),
            multicast: self.multicast,
        };
        let uuid = unique_number();
        let backend = SimulatedGpu::new(self.machine.add_gpu(), uuid, self.address_space);
        Device::new(Arc::new(backend), info, DeviceId(uuid as u64))
    }
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Simulator").finish_non_exhaustive()
    }
}

fn seeded(seed: u64) -> sim::Config {
    let mut config = sim::Config::default();
    config.seed = seed;
    config
}

fn failure(cause: impl ToString) -> Error {
    Error::Simulator { report: cause.to_string() }
}
