//! Groups of ranks, and the memory that they share.

mod agree;
mod bootstrap;
mod buffer;
mod descriptors;
mod farewell;
mod islands;
mod multicast;
mod offer;
mod options;
mod refusals;
mod roster;
mod setup;
mod symmetric;
mod teardown;

#[cfg(feature = "mpi")]
pub use bootstrap::MpiBootstrap;
pub use bootstrap::{Bootstrap, BootstrapError, Messenger, ThreadBootstrap};
#[cfg(feature = "internals")]
pub use buffer::read_copies;
pub(crate) use islands::P2pDomains;
pub use options::{GroupOptions, Sharing, Transport};
pub(crate) use refusals::{add_to_count, prepare_count};

use std::sync::Arc;

use warpweld_kernels::collective::Header;
use warpweld_kernels::collective::workspace::MAX_RANKS;

use crate::device::LastStream;
use crate::device::failures::Watched;
use crate::ops::collective::{Collectives, StaleResiduals};
use crate::ops::executor::Executors;
use crate::{Device, Element, Error, Result, StreamRef};
use roster::Topology;
use symmetric::Symmetric;

/// One rank's membership of 1 to 64 ranks.
///
/// Its collectives need all ranks' GPUs to reach each other's memory. If they do not, the group is
/// still made, and those calls return [`Error::Unreachable`]. [Plans](crate::plan) can still run.
///
/// All ranks make the same calls, with the same shapes and types, in the same order. Empty calls and
/// refused ones count too; see [`retry`](Self::retry).
///
/// If ranks make different calls, or one waits for another beyond the
/// [timeout](GroupOptions::timeout), the group is *poisoned*. The outputs of that call and of every
/// later one are NaN, and every launch, wait and read gives [`Error::OutOfStep`] or [`Error::Timeout`].
///
/// Dropping a group waits for the device. With multicast or [`Sharing::LegacyIpc`] it then waits, up
/// to the timeout, for ranks in other processes to drop theirs, unless it is poisoned. Memory that
/// another rank may still use is never freed.
pub struct Group {
    /// Or why there is no shared memory.
    shared: Result<Shared>,
    holds: Vec<buffer::Hold>,
    pub(crate) executors: Executors,
    refusals: refusals::Refusals,
    pub(crate) stale: Arc<Watched<StaleResiduals>>,
    pub(crate) device: Device,
    pub(crate) roster: Topology,
    pub(crate) options: GroupOptions,
    passed_over: Vec<(Sharing, String)>,
    no_multicast: Option<String>,
}

struct Shared {
    /// Declared first, because dropping it waits for the kernels.
    workspaces: Symmetric,
    collectives: Collectives,
}

impl Group {
    /// Joins the ranks of `bootstrap`, all of which call this together.
    ///
    /// If they disagree, or one fails, all get the same error. The bootstrap is not kept.
    /// Loading kernels may wait for those that run in this process, so none of those may be waiting
    /// for a call that this thread has yet to make.
    pub fn new(device: &Device, bootstrap: &dyn Bootstrap, options: &GroupOptions) -> Result<Self> {
        setup::join(device, bootstrap, options)
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.roster.size()
    }

    /// How the ranks share memory, if they do. Never [`Sharing::Auto`].
    pub fn sharing(&self) -> Option<Sharing> {
        Some(self.shared.as_ref().ok()?.workspaces.props.sharing)
    }

    /// Why a way of sharing was passed over, if it was tried and is not in use.
    pub fn why_not(&self, sharing: Sharing) -> Option<&str> {
        self.passed_over.iter().find(|(way, _)| *way == sharing).map(|(_, why)| why.as_str())
    }

    /// The transport in use. Never [`Transport::Auto`], and without [shared memory](Self::sharing) it
    /// means nothing.
    pub fn transport(&self) -> Transport {
        if self.no_multicast.is_none() { Transport::Multicast } else { Transport::PeerToPeer }
    }

    /// Why multicast is off, if it is.
    pub fn why_no_multicast(&self) -> Option<&str> {
        self.no_multicast.as_deref()
    }

    /// Loads the kernels for another element type than that of the options.
    ///
    /// Otherwise its first call loads them, which is slow, cannot be captured in a graph, and stalls
    /// until the timeout if another rank is already waiting in the same CUDA context.
    pub fn prepare<T: Element>(&self) -> Result<()> {
        self.collectives()?.prepare(T::TYPE)
    }

    /// Reports whether a call has failed so far, or else what [`Device::check`] does. It neither blocks
    /// nor calls the driver.
    ///
    /// A call's outputs are valid if this succeeds after its stream has finished it.
    pub fn check(&self) -> Result<()> {
        self.check_poison()?;
        self.device.check()
    }

    fn check_poison(&self) -> Result<()> {
        self.executors.check()?;
        self.shared.as_ref().map_or(Ok(()), |shared| shared.collectives.check())
    }

    /// Where the ranks' calls are counted and compared. Without shared memory, the first executor makes it.
    pub(crate) fn header(&self) -> Option<Header> {
        match &self.shared {
            Ok(shared) => Some(shared.collectives.header()),
            Err(_) => self.executors.header(),
        }
    }

    /// Waits for the stream, then [checks](Self::check). The next call may use any stream.
    pub fn synchronize<'s>(&mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let stream = stream.into();
        stream.synchronize(&self.device)?;
        self.last_stream().synchronized(stream);
        self.check()
    }

    /// Lets the next call use any stream, after one on a [borrowed stream](StreamRef::from_raw). Its
    /// lender has then ordered the two, by an event or by waiting.
    ///
    /// After a call on a [`Stream`](crate::Stream) this does nothing, because the group orders the next
    /// call behind that one itself.
    pub fn release_stream(&mut self) {
        self.last_stream().release();
    }

    /// Orders the calls of every kind.
    pub(crate) fn last_stream(&mut self) -> &mut LastStream {
        match &mut self.shared {
            Ok(shared) => &mut shared.collectives.stream,
            Err(_) => &mut self.executors.stream,
        }
    }

    pub(crate) fn collectives(&self) -> Result<&Collectives> {
        self.shared.as_ref().map(|shared| &shared.collectives).map_err(Error::clone)
    }

    pub(crate) fn collectives_mut(&mut self) -> Result<&mut Collectives> {
        self.shared.as_mut().map(|shared| &mut shared.collectives).map_err(|error| error.clone())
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

/// Gives this rank's value back if every rank has one. Otherwise all get the same error.
pub(crate) fn on_all_ranks<K>(bootstrap: &dyn Bootstrap, mine: Result<K>) -> Result<K> {
    Ok(agree::all(bootstrap, mine.map_err(Into::into))?)
}

pub(crate) fn check_world(ranks: usize) -> Result<()> {
    if (1..=MAX_RANKS as usize).contains(&ranks) {
        return Ok(());
    }
    Err(Error::argument("ranks", format!("is {ranks}, but a group has 1 to {MAX_RANKS}")))
}
