//! A block's shared memory, which remembers for each cell whether its contents may be used yet.
//!
//! An asynchronous copy writes at once, the earliest that a GPU may, and its cell stays closed until
//! the copy has been waited for, the latest that a GPU may need.

use std::collections::BTreeMap;

use crate::hazards::Hazards;
use crate::launch::WARP_SIZE;

/// Bytes in a cell: what one thread copies, and a row of a matrix that `ldmatrix` reads.
pub const CELL_BYTES: usize = 16;
/// Fresh shared memory reads as NaN in every float format, so using it shows.
const UNWRITTEN: u8 = 0xFF;

/// Who accesses shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// A thread.
    Generic,
    /// The tensor cores or the copy engine, which see a thread's write only after its proxy fence.
    Async,
}

/// How a cell is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// By a store.
    Store,
    /// By a copy in the thread's open group.
    Copy,
    /// By the copy engine, which reports to the mbarrier at this offset.
    Bulk(u32),
}

#[derive(Clone, Copy)]
enum Mark {
    Stored { thread: u32, fences: u32 },
    Copied { thread: u32, group: u32 },
    Bulk { barrier: u32, waits: u32 },
}

/// Groups of asynchronous operations, which complete in order.
#[derive(Clone, Copy, Default)]
pub struct Groups {
    committed: u32,
    completed: u32,
}

impl Groups {
    /// Closes the open group, and returns its number.
    pub fn commit(&mut self) -> u32 {
        self.committed += 1;
        self.committed - 1
    }

    /// Completes all but the latest `pending` groups.
    pub fn wait(&mut self, pending: u32) {
        self.completed = self.completed.max(self.committed.saturating_sub(pending));
    }

    /// Whether the group of this number has been waited for.
    pub fn has_completed(self, group: u32) -> bool {
        group < self.completed
    }
}

#[derive(Clone, Copy, Default)]
struct Progress {
    copies: Groups,
    products: Groups,
    fences: u32,
    /// `copies` at the last fence.
    fenced: Groups,
}

pub(crate) struct SharedMemory {
    pub(crate) bytes: Vec<u8>,
    /// Empty until the block first handles whole cells, so that other kernels pay nothing.
    marks: Vec<Option<Mark>>,
    threads: Vec<Progress>,
    bulk_waits: BTreeMap<u32, u32>,
    pub(crate) hazards: Hazards,
}

impl SharedMemory {
    pub(crate) fn new(bytes: u32) -> Self {
        let bytes = vec![UNWRITTEN; bytes as usize];
        let (marks, threads, bulk_waits, hazards) = Default::default();
        Self { bytes, marks, threads, bulk_waits, hazards }
    }

    #[inline]
    pub(crate) fn is_tracked(&self) -> bool {
        !self.threads.is_empty()
    }

    /// The memory as one of the block's `threads` sees it.
    #[inline]
    pub(crate) fn seen_by(&mut self, thread: u32, threads: u32) -> Cells<'_> {
        if !self.is_tracked() {
            self.marks = vec![None; self.bytes.len().div_ceil(CELL_BYTES)];
            self.threads = vec![Progress::default(); threads as usize];
            self.hazards = Hazards::new(self.marks.len());
        }
        Cells { memory: self, thread }
    }
}

/// A block's shared memory, and the running thread's asynchronous work.
pub struct Cells<'a> {
    memory: &'a mut SharedMemory,
    thread: u32,
}

impl Cells<'_> {
    /// All bytes, unchecked: for a model that has checked what it reads.
    pub fn bytes(&self) -> &[u8] {
        &self.memory.bytes
    }

    /// Reads the cell at `offset`, or says why that is wrong.
    #[inline]
    pub fn read(&mut self, offset: u32, proxy: Proxy) -> Result<[u8; CELL_BYTES], &'static str> {
        let bytes = self.memory.bytes.get(offset as usize..).and_then(<[u8]>::first_chunk);
        if !(offset as usize).is_multiple_of(CELL_BYTES) {
            return Err("misaligned");
        }
        let bytes = *bytes.ok_or("out of bounds")?;
        self.check(offset, proxy).map(|()| bytes)
    }

    /// Writes the cell at `offset`, or says why that is wrong.
    #[inline]
    pub fn write(
        &mut self,
        offset: u32,
        bytes: [u8; CELL_BYTES],
        how: Write,
    ) -> Result<(), &'static str> {
        self.read(offset, Proxy::Generic)?;
        self.memory.bytes[offset as usize..][..CELL_BYTES].copy_from_slice(&bytes);
        self.mark(offset, how)
    }

    /// The thread's groups of copies.
    pub fn copies(&mut self) -> &mut Groups {
        &mut self.progress().copies
    }

    /// The thread's groups of matrix products.
    pub fn products(&mut self) -> &mut Groups {
        &mut self.progress().products
    }

    /// Shows the thread's stores and completed copies to [`Proxy::Async`].
    pub fn proxy_fence(&mut self) {
        let progress = self.progress();
        progress.fences += 1;
        progress.fenced = progress.copies;
    }

    /// Opens the cells of all bulk copies that have reported to the mbarrier at this offset.
    pub fn bulk_copies_landed(&mut self, barrier: u32) {
        *self.memory.bulk_waits.entry(barrier).or_default() += 1;
    }

    #[inline]
    pub(crate) fn check(&mut self, offset: u32, proxy: Proxy) -> Result<(), &'static str> {
        let of = |thread: u32| &self.memory.threads[thread as usize];
        let (landed, fenced) = match self.memory.marks[offset as usize / CELL_BYTES] {
            None => (true, true),
            Some(Mark::Stored { thread, fences }) => (true, of(thread).fences > fences),
            Some(Mark::Copied { thread, group }) => {
                (of(thread).copies.has_completed(group), of(thread).fenced.has_completed(group))
            }
            Some(Mark::Bulk { barrier, waits }) => (self.bulk_waits(barrier) > waits, true),
        };
        if !landed {
            Err("in an asynchronous copy that has not been waited for")
        } else if proxy == Proxy::Async && !fenced {
            Err("read by the tensor cores, but its writer has made no proxy fence")
        } else {
            self.memory
                .hazards
                .read(offset as usize / CELL_BYTES, (self.thread / WARP_SIZE) as usize)
        }
    }

    #[inline]
    pub(crate) fn mark(&mut self, offset: u32, how: Write) -> Result<(), &'static str> {
        let (thread, progress) = (self.thread, *self.progress());
        self.memory.marks[offset as usize / CELL_BYTES] = Some(match how {
            Write::Store => Mark::Stored { thread, fences: progress.fences },
            Write::Copy => Mark::Copied { thread, group: progress.copies.committed },
            Write::Bulk(barrier) => Mark::Bulk { barrier, waits: self.bulk_waits(barrier) },
        });
        let (cell, warp) = (offset as usize / CELL_BYTES, (thread / WARP_SIZE) as usize);
        self.memory.hazards.write(cell, warp, matches!(how, Write::Bulk(_)))
    }

    fn bulk_waits(&self, barrier: u32) -> u32 {
        self.memory.bulk_waits.get(&barrier).copied().unwrap_or(0)
    }

    fn progress(&mut self) -> &mut Progress {
        &mut self.memory.threads[self.thread as usize]
    }
}
