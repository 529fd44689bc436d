//! Groups of ranks, and the memory that they share.

mod agree;
mod bootstrap;
mod options;
mod setup;
mod symmetric;
mod teardown;

#[cfg(feature = "mpi")]
pub use bootstrap::MpiBootstrap;
pub use bootstrap::{Bootstrap, BootstrapError, ThreadBootstrap};
pub use options::GroupOptions;

use std::time::Duration;

use warpweld_kernels::collective::workspace::MAX_RANKS;

use crate::collective::Collectives;
use crate::{Device, Element, Error, Result, StreamRef};
use symmetric::Symmetric;

/// One rank's membership of 1 to 64 ranks on one host, whose GPUs reach each other's memory.
///
/// All ranks make the same calls, with the same shapes and types, in the same order. Nothing checks
/// this: ranks that are out of step can get wrong sums and no error. So after a call was refused
/// on one rank alone, repeat it there, corrected, or drop the group.
///
/// If a rank
/// waits for another beyond the [timeout](GroupOptions::timeout), its group is *poisoned*:
/// [`check`](Self::check) and every later call return [`Error::Timeout`].
///
/// Dropping a group waits for the device. It then waits, up to the timeout, for ranks in other
/// processes to drop theirs, unless it is poisoned. If one has not, it may still write to the
/// workspace, which is kept until a later group on this device finds that it has.
pub struct Group {
    workspaces: Symmetric,
    pub(crate) collectives: Collectives,
    pub(crate) device: Device,
    rank: usize,
    size: usize,
    timeout: Duration,
}

impl Group {
    /// Joins the ranks of `bootstrap`, all of which call this together.
    ///
    /// If they disagree, or one fails, all get the same error. The bootstrap is not kept.
    pub fn new(device: &Device, bootstrap: &dyn Bootstrap, options: &GroupOptions) -> Result<Self> {
        setup::join(device, bootstrap, options)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Loads the kernels for another element type than that of the options.
    ///
    /// Otherwise its first call loads them, which is slow, cannot be captured in a graph, and stalls
    /// until the timeout if another rank is already waiting in the same CUDA context.
    pub fn prepare<T: Element>(&self) -> Result<()> {
        self.collectives.prepare(T::TYPE)
    }

    /// Reports whether a wait has expired so far. It neither blocks nor calls the driver.
    ///
    /// A call's outputs are valid if this succeeds after its stream has finished it.
    pub fn check(&self) -> Result<()> {
        self.collectives.check()
    }

    /// Waits for the stream, then [checks](Self::check). The next call may use any stream.
    pub fn synchronize<'s>(&mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let stream = stream.into().on(&self.device)?;
        self.device.backend().synchronize(stream)?;
        self.collectives.stream.take_if(|last| *last == stream);
        self.check()
    }

    /// Lets the next call use any stream. The caller sees to it, by an event or by waiting, that
    /// this call starts after the last has finished. Calls that overlap give wrong sums or time out.
    pub fn release_stream(&mut self) {
        self.collectives.stream = None;
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Group(rank {} of {} on {})",
            self.rank(),
            self.size(),
            self.device.info()
        )
    }
}

pub(crate) fn check_world(ranks: usize) -> Result<()> {
    if (1..=MAX_RANKS as usize).contains(&ranks) {
        return Ok(());
    }
    Err(Error::argument("ranks", format!("is {ranks}, but a group has 1 to {MAX_RANKS}")))
}
