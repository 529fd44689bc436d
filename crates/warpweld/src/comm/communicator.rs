//! What a rank keeps between calls, for collectives and executors alike.

use std::mem::{replace, take};
use std::ops::Range;
use std::sync::Arc;

use warpweld_kernels::collective::workspace::HEADER_BYTES;
use warpweld_kernels::collective::{Header, REFUSAL};
use warpweld_simt::global::DevPtr;

use super::buffer::Hold;
use super::options::{CommOptions, Sharing};
use super::regions::Region;
use super::roster::Topology;
use super::stale::StaleResiduals;
use super::symmetric::Symmetric;
use super::workspace::Workspace;
use crate::device::failures::{ErrorFlag, Watched};
use crate::device::{Buffer, Device, LastStream, Stream};
use crate::error::{Error, Result};

/// One rank's side of a group, as operations see it. The fields are dropped in this order.
pub(crate) struct Communicator {
    /// The ranks' workspaces, or why the ranks share no memory.
    pub shared: Result<Shared>,
    pub(super) holds: Vec<Hold>,
    /// The poison flags of the executors. A flag that is set stays here when its executor has gone.
    pub executor_flags: Vec<Arc<Watched<dyn ErrorFlag>>>,
    /// Orders the group's calls of every kind.
    pub last_stream: LastStream,
    /// All proxies copy on one stream, because a GPU has few hardware queues, and one that is shared
    /// with a waiting kernel's stream would hold them up.
    pub proxy_stream: Option<Arc<Stream>>,
    /// Stands in for the workspace's header, in a group that shares no memory.
    pub own_header: Option<Arc<Buffer<u8>>>,
    /// How many executors the group has made. All ranks agree on that.
    pub executors_made: u64,
    pub refusals: Refusals,
    pub stale: Arc<Watched<StaleResiduals>>,
    pub device: Device,
    pub roster: Topology,
    pub options: CommOptions,
}

/// The workspaces of a group that shares memory.
pub(crate) struct Shared {
    /// Declared first, because dropping it waits for the kernels.
    pub memory: Symmetric,
    pub workspace: Workspace,
}

/// The host's part of the count of refused calls.
#[derive(Default)]
pub(crate) struct Refusals {
    /// What has yet to be added to the device's count, for want of a stream that could take the kernel.
    pub unsent: u32,
    /// Whether the last call was refused, and no retry has been announced.
    pub last_was_refused: bool,
}

impl Refusals {
    /// Takes back the count of the last call, if that call was refused.
    pub fn retry(&mut self) {
        if take(&mut self.last_was_refused) {
            self.unsent = self.unsent.wrapping_sub(REFUSAL);
        }
    }
}

impl Communicator {
    pub fn new(
        device: &Device,
        roster: Topology,
        options: &CommOptions,
        shared: Result<Shared>,
    ) -> Self {
        Self {
            shared,
            holds: Vec::new(),
            executor_flags: Vec::new(),
            last_stream: LastStream::default(),
            proxy_stream: None,
            own_header: None,
            executors_made: 0,
            refusals: Refusals::default(),
            stale: device.watch(StaleResiduals::default()),
            device: device.clone(),
            roster,
            options: options.clone(),
        }
    }

    pub fn rank(&self) -> usize {
        self.roster.rank
    }

    pub fn size(&self) -> usize {
        self.roster.size()
    }

    /// How the ranks share memory, if they do.
    pub fn sharing(&self) -> Option<Sharing> {
        Some(self.shared.as_ref().ok()?.memory.props.sharing)
    }

    /// Fails with [`Error::Unreachable`] if the ranks share no memory.
    #[inline]
    pub fn workspace(&self) -> Result<&Workspace> {
        self.shared.as_ref().map(|shared| &shared.workspace).map_err(Error::clone)
    }

    pub fn workspace_mut(&mut self) -> Result<&mut Workspace> {
        self.shared.as_mut().map(|shared| &mut shared.workspace).map_err(|error| error.clone())
    }

    /// The symmetric buffer that has all these bytes, and its number.
    pub fn region_of(&self, bytes: Range<u64>) -> Option<&(u64, Region)> {
        self.shared.as_ref().ok()?.workspace.regions.find(bytes)
    }

    /// Reports a poisoned group, or else what [`Device::check`] does.
    pub fn check(&self) -> Result<()> {
        self.check_poison()?;
        self.device.check()
    }

    #[inline]
    pub fn check_poison(&self) -> Result<()> {
        self.executor_flags.iter().try_for_each(|flag| flag.check())?;
        self.shared.as_ref().map_or(Ok(()), |shared| shared.workspace.check())
    }

    /// Where the ranks' calls are counted and compared. Without shared memory, the first executor makes it.
    pub fn header(&self) -> Option<Header> {
        match &self.shared {
            Ok(shared) => Some(shared.workspace.header()),
            Err(_) => self.own_header.as_deref().map(header_in),
        }
    }

    /// The header, which is allocated now if the group has none yet.
    pub fn ensure_header(&mut self) -> Result<Header> {
        if let Some(header) = self.header() {
            return Ok(header);
        }
        let buffer = Arc::new(self.device.zeros(HEADER_BYTES as usize)?);
        Ok(header_in(self.own_header.insert(buffer)))
    }

    /// Moves all that needs a teardown into a new value.
    fn hollow_out(&mut self) -> Self {
        Self {
            shared: replace(&mut self.shared, Err(Error::argument("group", "has been dropped"))),
            holds: take(&mut self.holds),
            executor_flags: take(&mut self.executor_flags),
            last_stream: take(&mut self.last_stream),
            proxy_stream: self.proxy_stream.take(),
            own_header: self.own_header.take(),
            executors_made: self.executors_made,
            refusals: take(&mut self.refusals),
            stale: Arc::clone(&self.stale),
            device: self.device.clone(),
            roster: self.roster.clone(),
            options: self.options.clone(),
        }
    }
}

fn header_in(buffer: &Buffer<u8>) -> Header {
    Header(DevPtr::new(buffer.memory.address()))
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.device.has_open_capture() {
            return self.device.clone().drop_outside_captures(self.hollow_out());
        }
        // A call in flight may yet poison the group.
        let is_idle = self.device.backend().synchronize_device().is_ok();
        // Unlike `check`, this leaves a failure that nobody has seen for the next wait to report.
        let collectives = self.shared.as_ref().is_ok_and(|shared| shared.workspace.has_failed());
        let is_poisoned = collectives || self.executor_flags.iter().any(|flag| flag.is_set());
        if is_poisoned {
            self.stale.waive();
        }
        let waits = is_idle && !is_poisoned;
        if let (true, Ok(shared)) = (waits && !std::thread::panicking(), &mut self.shared) {
            shared.memory.leave(self.options.timeout);
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (rank, size) = (self.rank(), self.size());
        write!(formatter, "rank {rank} of {size} on {}", self.device.info())
    }
}
