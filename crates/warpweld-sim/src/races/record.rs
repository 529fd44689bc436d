//! What is remembered of an access.

use std::rc::Rc;

use super::shadow::CELL_BYTES;
use super::viewpoint::{Message, Viewpoint};
use crate::{Access, Kind, Order, Scope};

pub(super) struct Record {
    pub(super) grid: u32,
    pub(super) block: u32,
    pub(super) thread: u16,
    pub(super) time: u32,
    /// A bit for each byte of its cell that it still speaks for.
    pub(super) bytes: u16,
    pub(super) kind: Kind,
    pub(super) order: Order,
    pub(super) scope: Scope,
    /// A strong read that saw a write which it was not ordered after. Whatever follows the read
    /// follows that write, too.
    pub(super) witness: bool,
    /// Whether it has displaced a witness of its kernel, whose thread is now unknown.
    pub(super) displaced_witness: bool,
    /// Of a strong write.
    pub(super) message: Option<Rc<Message>>,
}

impl Record {
    /// The access lies within one cell.
    #[inline]
    pub(super) fn new(view: &Viewpoint, access: &Access) -> Self {
        let Access { kind, address, bytes, order, scope, .. } = *access;
        Self {
            grid: view.grid,
            block: view.block,
            thread: view.thread,
            time: view.time,
            bytes: (u16::MAX >> (CELL_BYTES - bytes)) << (address as usize % CELL_BYTES),
            kind,
            order,
            scope,
            witness: false,
            displaced_witness: false,
            message: None,
        }
    }

    #[inline]
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.bytes & other.bytes != 0
    }

    /// Whether one went through a multicast view and the other did not.
    #[inline]
    pub(super) fn aliases(&self, other: &Self) -> bool {
        self.kind.is_multicast() != other.kind.is_multicast()
    }

    #[inline]
    pub(super) fn same_thread(&self, other: &Self) -> bool {
        (self.thread, self.block, self.grid) == (other.thread, other.block, other.grid)
    }

    /// Whether they differ in nothing but their bytes.
    #[inline]
    pub(super) fn same_but_for_bytes(&self, other: &Self) -> bool {
        let facts = |record: &Self| {
            let Self { time, kind, order, scope, witness, .. } = *record;
            (time, kind, order, scope, witness, record.message.as_ref().map(Rc::as_ptr))
        };
        self.same_thread(other) && facts(self) == facts(other)
    }
}
