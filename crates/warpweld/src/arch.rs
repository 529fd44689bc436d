//! What a device is, and which code it runs.

use std::fmt;

use crate::{Error, Result};

/// An architecture that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Ampere, and every later GPU.
    Sm80,
    /// Hopper, and every later GPU. Adds clusters, dependent launch and FP8 conversion in hardware.
    Sm90,
    /// Hopper, and no other GPU. Adds asynchronous matrix products.
    Sm90a,
    /// Blackwell of compute capability 10.0, and no other GPU. Adds FP4 conversion in hardware.
    Sm100a,
}

impl Target {
    pub(crate) fn capability(self) -> u32 {
        match self {
            Self::Sm80 => 80,
            Self::Sm90 | Self::Sm90a => 90,
            Self::Sm100a => 100,
        }
    }

    /// Whether its code has clusters and dependent launch.
    pub(crate) fn has_sm90(self) -> bool {
        self.capability() >= Self::Sm90.capability()
    }

    /// The largest cluster that every GPU with this code can run.
    pub(crate) fn largest_cluster(self) -> u32 {
        if self.has_sm90() { 8 } else { 1 }
    }

    /// Whether only GPUs of exactly its capability run it.
    pub(crate) fn is_specific(self) -> bool {
        matches!(self, Self::Sm90a | Self::Sm100a)
    }

    fn runs_on(self, capability: u32) -> bool {
        capability == self.capability() || (capability > self.capability() && !self.is_specific())
    }

    /// CUDA 11.8 brought `cuLaunchKernelEx`, 12.2 brought PTX 8.2, and 12.8 Blackwell.
    fn least_driver(self) -> u32 {
        match self {
            Self::Sm80 => 11_080,
            Self::Sm90 | Self::Sm90a => 12_020,
            Self::Sm100a => 12_080,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.is_specific() { "a" } else { "" };
        write!(formatter, "sm_{}{suffix}", self.capability())
    }
}

/// A description of a [`Device`](crate::Device).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Whether this is the simulator.
    pub simulated: bool,
    /// The compute capability: 90 for 9.0.
    pub capability: u32,
    /// The code that it runs.
    pub target: Target,
    /// Streaming multiprocessors.
    pub multiprocessors: u32,
    /// The most shared memory that a block can have.
    pub(crate) shared_bytes: u32,
    /// The newest CUDA that the driver supports: 13000 for 13.0. The simulator has no driver.
    pub driver_version: Option<u32>,
    /// The ordinals of the other GPUs whose memory this one can reach.
    pub peers: Vec<usize>,
    /// Whether the hardware has NVLink multicast.
    pub multicast: bool,
}

impl DeviceInfo {
    pub(super) fn with_target(self, target: Target) -> Result<Self> {
        if !self.simulated && !target.runs_on(self.capability) {
            return Err(Error::GpuTooOld { name: self.name, found: self.capability, target });
        }
        let needed = target.least_driver();
        match self.driver_version {
            Some(found) if found < needed => Err(Error::DriverTooOld { found, needed, target }),
            _ => Ok(Self { target, ..self }),
        }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({} code)", self.name, self.target)
    }
}

/// What a simulated device has exchanged with others since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes stored into other devices' memory.
    pub remote_bytes_written: u64,
    /// Bytes loaded from other devices' memory.
    pub remote_bytes_read: u64,
    /// The longest chain of exchanges, each waiting on the last, that it has seen the end of.
    /// Seeing a peer's store is one, and so is a remote load. Chains end at a process's edge.
    pub round_trips: u32,
}
