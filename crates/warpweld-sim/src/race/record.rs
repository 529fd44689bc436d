//! What the shadow memory remembers of one access.

use std::rc::Rc;

use super::clock::Clock;
use super::thread_clock::{Message, ThreadClock};
use crate::access::{Access, Kind, Order, Scope};

/// The unit of shadow memory. It is the size of the widest access, so no access spans two granules.
pub(super) const GRANULE_BYTES: usize = 16;

pub(super) struct Record {
    pub(super) grid: u32,
    pub(super) block: u32,
    pub(super) thread: u16,
    pub(super) time: u32,
    /// A mask of the granule's bytes for which this record is still current.
    pub(super) bytes: u16,
    pub(super) kind: Kind,
    pub(super) order: Order,
    pub(super) scope: Scope,
    /// Whether this is a strong read that saw a write which it was not ordered after. Whatever is
    /// ordered after such a *witness* is ordered after that write too.
    pub(super) witness: bool,
    /// Whether this record has evicted a witness of the same kernel, whose thread is now unknown.
    pub(super) displaced_witness: bool,
    /// The message that a strong write carries.
    pub(super) message: Option<Rc<Message>>,
}

impl Record {
    /// Records an access by the running thread. The access must lie within one granule.
    #[inline]
    pub(super) fn new(thread_clock: &ThreadClock, access: &Access) -> Self {
        let Access { kind, address, bytes, order, scope, .. } = *access;
        Self {
            grid: thread_clock.grid,
            block: thread_clock.block,
            thread: thread_clock.thread,
            time: thread_clock.time,
            bytes: (u16::MAX >> (GRANULE_BYTES - bytes)) << (address as usize % GRANULE_BYTES),
            kind,
            order,
            scope,
            witness: false,
            displaced_witness: false,
            message: None,
        }
    }

    /// Whether `clock` contains this access, which was made on `stream`. If `fenced`, an alias fence
    /// must also lie on the path from the access.
    #[inline]
    pub(super) fn is_in(&self, clock: &Clock, stream: u32, fenced: bool) -> bool {
        let Self { grid, block, thread, time, .. } = *self;
        grid <= clock.finished_if(stream, fenced)
            || clock.progress(grid).is_some_and(|known| known.contains(block, thread, time, fenced))
    }

    #[inline]
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.bytes & other.bytes != 0
    }

    /// Whether one of the two accesses went through a multicast view and the other did not.
    #[inline]
    pub(super) fn aliases(&self, other: &Self) -> bool {
        self.kind.is_multicast() != other.kind.is_multicast()
    }

    #[inline]
    pub(super) fn same_thread(&self, other: &Self) -> bool {
        (self.thread, self.block, self.grid) == (other.thread, other.block, other.grid)
    }

    /// Whether the two records differ only in their bytes, so that they can be merged.
    #[inline]
    pub(super) fn same_except_bytes(&self, other: &Self) -> bool {
        let facts = |record: &Self| {
            let Self { time, kind, order, scope, witness, .. } = *record;
            (time, kind, order, scope, witness, record.message.as_ref().map(Rc::as_ptr))
        };
        self.same_thread(other) && facts(self) == facts(other)
    }
}
