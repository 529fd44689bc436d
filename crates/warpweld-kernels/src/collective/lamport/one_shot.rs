//! The one-shot: every rank pushes its addend to every other, and each sums all rows.

use bytemuck::Zeroable;
use warpweld_simt::{grid, thread};

use super::super::without_limits;
use super::LamportParams;
use super::handshake::Handshake;
use super::slot::{ANY_WORLD, Area, NOBODY};
use crate::element::Element;
use crate::matrix::PackCoord;
use crate::quant::{Code, Quantized};
use crate::row::{Reducer, RowSchedule, Source};

/// A kernel for a fixed `WORLD` writes no format but FP8 with a scale for the tensor or each row.
///
/// # Safety
/// The parameters describe live memory of their shape, the launch suits walk `W`, and the grid is
/// resident all at once. `WORLD` is the group's size or [`ANY_WORLD`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn one_shot<T: Element, W: RowSchedule, const WORLD: u32>(params: &LamportParams) {
    let mut rows = without_limits(&params.rows);
    if WORLD != ANY_WORLD {
        let Quantized { codes, scale, scaling, .. } = rows.quantized;
        rows.quantized =
            Quantized { codes, scale, scaling, code: Code::E4M3, ..Zeroable::zeroed() };
    }
    let world = if WORLD == ANY_WORLD { params.link.world } else { WORLD };
    // SAFETY: the caller's duty. A thread publishes the slots that it later stores, so an output
    // may be the input.
    unsafe {
        let reducer = Reducer::new(&rows);
        let inbox = Inbox::<WORLD> { params, handshake: Handshake::new(&params.link, world) };
        grid::wait_for_predecessor();
        W::run::<T, _>(&rows, inbox, reducer);
        if WORLD == ANY_WORLD {
            params.padding.clear_with_whole_grid(&rows.quantized.grid);
        }
    }
}

struct Inbox<'a, const WORLD: u32> {
    params: &'a LamportParams,
    handshake: Handshake,
}

impl<const WORLD: u32> Inbox<'_, WORLD> {
    #[cfg_attr(gpu, inline(always))]
    fn area(&self) -> Area {
        let senders = if WORLD == ANY_WORLD { self.params.link.world } else { WORLD };
        Area { start: self.handshake.slot(self.params.slots), senders }
    }

    /// A multicast store comes back to its sender, who must see it land before emptying the cell.
    #[cfg_attr(gpu, inline(always))]
    fn skipped(&self) -> u32 {
        if self.params.link.has_multicast() { NOBODY } else { self.params.link.rank }
    }
}

impl<T: Element, const WORLD: u32> Source<T> for Inbox<'_, WORLD> {
    const PUBLISHES: bool = true;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the caller vouches for the slot.
        unsafe { self.params.input.load::<T>(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        let (link, signature) = (&self.params.link, self.params.signature as u32);
        // SAFETY: the kernel before has finished.
        unsafe { self.handshake.begin(link, self.area().senders, signature, true) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn publish(&self, at: PackCoord, addend: T::Pack) {
        let (link, area) = (&self.params.link, self.area());
        if !self.handshake.has_failed() {
            // SAFETY: the caller vouches for the cell, which every rank's slot has.
            unsafe {
                area.send_to_peers::<T>((link, area.senders), (at.pack_index, link.rank), addend)
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn published(&self) -> bool {
        // SAFETY: the whole grid is here, and past the barrier this block has read its state.
        unsafe {
            thread::sync_threads();
            self.handshake.count_it(&self.params.link);
            if WORLD == ANY_WORLD {
                self.handshake.await_unwatched(&self.params.link);
            }
        }
        true
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete(&self, at: PackCoord, own: T::Pack) -> T::Pack {
        let link = &self.params.link;
        let cell = self.area().cell::<T>(link.local, at.pack_index);
        // SAFETY: the caller vouches for the cell.
        unsafe { cell.sum::<T, WORLD>((link, &self.handshake), self.skipped(), own) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn confirm(&self) {
        // SAFETY: the caller brings the whole block.
        unsafe { self.handshake.confirm(&self.params.link) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn or_nan(&self, sum: T::Pack) -> T::Pack {
        self.handshake.or_nan::<T>(sum)
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn release(&self, at: PackCoord) {
        let cell = self.area().cell::<T>(self.params.link.local, at.pack_index);
        // SAFETY: the caller vouches for the cell.
        unsafe { cell.empty::<T, WORLD>(self.skipped()) }
    }
}
