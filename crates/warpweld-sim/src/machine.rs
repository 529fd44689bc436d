//! The host's side of a machine: its GPUs, their memory and waiting for them.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::memory::{AddressSpace, Home, Region};
use crate::races::{HeldRace, Host};
use crate::stream::Queue;
use crate::{Allocation, Config, Fault, Kind, ShareHandle, Stream, Traffic, lock, worker};

/// Everything that host threads and the worker both touch.
#[derive(Default)]
pub(crate) struct Board {
    pub(crate) queues: BTreeMap<u64, Queue>,
    pub(crate) memory: Arc<AddressSpace>,
    pub(crate) traffic: Vec<Traffic>,
    pub(crate) host: Host,
    pub(crate) fault: Option<Fault>,
    pub(crate) held_race: Option<HeldRace>,
    /// Whether somebody waits for queued work, which starts it at once.
    pub(crate) awaited: bool,
    pub(crate) closed: bool,
    /// Whether a multicast view has ever been made.
    pub(crate) has_multicast: bool,
    streams_made: u64,
}

pub(crate) struct Shared {
    pub(crate) config: Config,
    pub(crate) board: Mutex<Board>,
    pub(crate) work_queued: Condvar,
    pub(crate) work_done: Condvar,
}

/// Ends the worker when the last handle to the machine goes.
struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0.board).closed = true;
        self.0.work_queued.notify_one();
    }
}

/// Simulated GPUs with one address space and one scheduler. Clones are the same machine.
#[derive(Clone)]
pub struct Machine(Arc<Owner>);

impl Machine {
    /// A machine with no GPUs yet. It runs kernels on an operating-system thread of its own.
    pub fn new(config: Config) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            config,
            board: Mutex::default(),
            work_queued: Condvar::new(),
            work_done: Condvar::new(),
        });
        let owner = Owner(Arc::clone(&shared));
        std::thread::Builder::new()
            .name("warpweld-sim".into())
            .spawn(move || worker::run(&shared))?;
        Ok(Self(Arc::new(owner)))
    }

    /// What it was made with.
    pub fn config(&self) -> &Config {
        &self.shared().config
    }

    /// Adds a GPU.
    pub fn add_gpu(&self) -> Gpu {
        let mut board = self.board();
        board.traffic.push(Traffic::default());
        Gpu { machine: self.clone(), index: board.traffic.len() - 1 }
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.0.0
    }

    pub(crate) fn board(&self) -> MutexGuard<'_, Board> {
        lock(&self.shared().board)
    }

    /// Waits for the streams that `awaited` picks by their number and GPU.
    pub(crate) fn wait_for(&self, awaited: impl Fn(u64, usize) -> bool) -> Result<(), Fault> {
        let busy = |board: &Board| board.queues.iter().any(|(&id, queue)| awaited(id, queue.gpu));
        let mut board = self.wait_while(busy);
        if let Some(race) = board.held_race.take_if(|race| awaited(race.stream, race.gpu)) {
            board.fault.get_or_insert(Fault {
                report: race.report,
                seed: self.config().seed,
                stops: true,
            });
        }
        board.host.has_waited(awaited);
        board.fault.clone().map_or(Ok(()), Err)
    }

    /// Lets queued work run for as long as `busy` holds, or until a fault.
    pub(crate) fn wait_while(&self, busy: impl Fn(&Board) -> bool) -> MutexGuard<'_, Board> {
        let mut board = self.board();
        while board.fault.is_none() && busy(&board) {
            board.awaited = true;
            self.shared().work_queued.notify_one();
            board = self.shared().work_done.wait(board).unwrap_or_else(PoisonError::into_inner);
        }
        board
    }
}

/// One GPU of a machine. Clones are the same GPU.
#[derive(Clone)]
pub struct Gpu {
    pub(crate) machine: Machine,
    pub(crate) index: usize,
}

impl Gpu {
    /// The machine that it belongs to.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Memory on this GPU.
    pub fn allocate(&self, bytes: usize) -> io::Result<Allocation> {
        self.adopt(Region::private(bytes, Home::Gpu(self.index))?)
    }

    /// Memory on this GPU that other processes can import, and in which round trips are traced.
    pub fn allocate_shareable(&self, bytes: usize) -> io::Result<Allocation> {
        self.adopt(Region::shareable(bytes, Home::Gpu(self.index))?)
    }

    /// Host memory that kernels can reach.
    pub fn allocate_host(&self, bytes: usize) -> io::Result<Allocation> {
        self.adopt(Region::private(bytes, Home::Host)?)
    }

    /// Maps another machine's shareable memory, which must still be allocated.
    pub fn import(&self, handle: ShareHandle) -> io::Result<Allocation> {
        self.adopt(Region::import(handle)?)
    }

    /// A new address that stands for all the allocations that start at `copies`, which are of one
    /// size. Only `multimem` instructions may use it, and only while every copy is allocated.
    pub fn map_multicast(&self, copies: &[u64]) -> io::Result<Allocation> {
        let view = self.machine.board().memory.multicast(copies, Home::Gpu(self.index))?;
        self.machine.board().has_multicast = true;
        self.adopt(view)
    }

    fn adopt(&self, region: Region) -> io::Result<Allocation> {
        let region = Arc::new(region);
        let address =
            Arc::make_mut(&mut self.machine.board().memory).insert(Arc::clone(&region))?;
        Ok(Allocation { gpu: self.clone(), region, address })
    }

    pub(crate) fn free(&self, address: u64) {
        // After a fault nothing runs, so the memory is just as free to go.
        let _ = self.synchronize();
        Arc::make_mut(&mut self.machine.board().memory).remove(address);
    }

    /// Copies `data` to device memory now, whatever is queued. If that races with a kernel, the
    /// fault comes when the machine next runs.
    pub fn write(&self, address: u64, data: &[u8]) -> io::Result<()> {
        // SAFETY: `with_span` checked the range, and host slices never lie in device memory.
        self.with_span(Kind::Store, address, data.len(), |to| unsafe {
            to.copy_from(data.as_ptr(), data.len())
        })
    }

    /// Copies device memory into `data` now, as [`Self::write`] does.
    pub fn read(&self, address: u64, data: &mut [u8]) -> io::Result<()> {
        let len = data.len();
        // SAFETY: as in `write`.
        self.with_span(Kind::Load, address, len, |from| unsafe {
            from.copy_to(data.as_mut_ptr(), len)
        })
    }

    fn with_span(
        &self,
        kind: Kind,
        address: u64,
        bytes: usize,
        copy: impl FnOnce(*mut u8),
    ) -> io::Result<()> {
        let refused = |why: &str| io::Error::other(format!("{address:#x} is {why}"));
        let mut board = self.machine.board();
        let memory = Arc::clone(&board.memory);
        let (region, offset) = memory.find_unicast(address).map_err(refused)?;
        let pointer = region.span(offset, bytes).map_err(|why| refused(&why))?;
        if self.machine.config().checks_races && region.is_traced() {
            let busy = !board.queues.is_empty();
            board.host.copies(kind, address, bytes, busy);
        }
        drop(board);
        copy(pointer);
        Ok(())
    }

    /// A new stream.
    pub fn stream(&self) -> Stream {
        let mut board = self.machine.board();
        board.streams_made += 1;
        Stream { gpu: self.clone(), id: board.streams_made }
    }

    /// Waits for all streams of this GPU.
    pub fn synchronize(&self) -> Result<(), Fault> {
        self.machine.wait_for(|_, gpu| gpu == self.index)
    }

    /// The link traffic of the kernels that have finished.
    pub fn traffic(&self) -> Traffic {
        self.machine.board().traffic[self.index]
    }
}
