//! The options of a group that hold for all of its operations.

use std::time::Duration;

use warpweld_kernels::collective::workspace::MAX_RANKS;

use crate::error::{Error, Result};

/// How ranks come to reach each other's memory. [`Auto`](Self::Auto) tries the others in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharing {
    /// The first way that works for all ranks. If none does, the group has no shared memory.
    #[default]
    Auto,
    /// Plain pointers, among the threads of one process.
    InProcess,
    /// Fabric handles, which also cross the hosts of one NVLink domain. They need an IMEX channel.
    Fabric,
    /// File descriptors, sent over a Unix socket. They need one user and one network namespace.
    Descriptors,
    /// CUDA's older IPC handles, on one host. They allow no multicast.
    LegacyIpc,
}

impl Sharing {
    /// What [`Self::Auto`] tries, in order.
    pub(crate) const WAYS: [Self; 4] =
        [Self::InProcess, Self::Fabric, Self::Descriptors, Self::LegacyIpc];
}

/// How data travels between ranks that share memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Multicast if all ranks have it and it passes its test, and else peer to peer.
    #[default]
    Auto,
    /// Loads and stores that each reach one rank.
    PeerToPeer,
    /// Also loads and stores that reach all ranks at once, through an NVSwitch.
    Multicast,
}

/// The type in which the switch accumulates f16 and bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Accumulation {
    /// `f32`, rounded once.
    #[default]
    F32,
    /// The element type, rounded after every addition.
    Element,
}

/// The part of [`GroupOptions`](crate::GroupOptions) that a communicator keeps.
#[derive(Clone, Debug)]
pub(crate) struct CommOptions {
    pub timeout: Duration,
    pub sharing: Sharing,
    pub transport: Transport,
    /// The most CTAs in a kernel.
    pub max_blocks: u32,
    pub load_reduce: Option<Accumulation>,
    /// Stands in for the real host, in tests.
    pub host: Option<String>,
}

impl Default for CommOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            sharing: Sharing::Auto,
            transport: Transport::Auto,
            max_blocks: u32::MAX,
            load_reduce: None,
            host: None,
        }
    }
}

pub(crate) fn check_world(ranks: usize) -> Result<()> {
    if (1..=MAX_RANKS as usize).contains(&ranks) {
        return Ok(());
    }
    Err(Error::argument("ranks", format!("is {ranks}, but a group has 1 to {MAX_RANKS}")))
}
