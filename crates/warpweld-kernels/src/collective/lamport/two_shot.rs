//! The two-shot: runs of 32 cells belong to the ranks in turn. Each rank pushes its addends to their
//! owners, who push the sums to all. Every rank then runs the epilogue on all rows, because only
//! sums are certain never to look empty.

use bytemuck::Zeroable;
use warpweld_simt::warp::{WARP_SIZE, lane_id};
use warpweld_simt::{grid, hint, thread};

use super::super::{DeviceComm, without_limits};
use super::LamportParams;
use super::handshake::Handshake;
use super::slot::{ANY_WORLD, Area, NOBODY};
use crate::choices;
use crate::element::Element;
use crate::matrix::PackCoord;
use crate::row::{Reducer, RowSchedule, Source};

choices! {
    /// What a launch does of the two-shot.
    Phases {
        /// All of it.
        BOTH = 0,
        /// It ends when this rank has sent its sums. The rows need no reduction.
        EXCHANGE = 1,
        /// It takes the sums of the exchange before it through the epilogue. There is no input.
        FINISH = 2,
    }
}

/// # Safety
/// The parameters describe live memory of their shape, the launch suits walk `W`, and the grid is
/// resident all at once.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn two_shot<T: Element, W: RowSchedule>(params: &LamportParams) {
    let rows = without_limits(&params.rows);
    // SAFETY: the caller's duty. A thread publishes the slots that it later stores, so an output
    // may be the input.
    unsafe {
        let reducer = Reducer::new(&rows);
        let handshake = Handshake::new(&params.link, params.link.world);
        grid::wait_for_predecessor();
        W::run::<T, _>(&rows, Exchange { params, handshake }, reducer);
        params.padding.clear_with_whole_grid(&rows.quantized.grid);
    }
}

struct Exchange<'a> {
    params: &'a LamportParams,
    handshake: Handshake,
}

impl Exchange<'_> {
    #[cfg_attr(gpu, inline(always))]
    fn addends(&self) -> Area {
        Area { start: self.handshake.slot(self.params.slots), senders: self.params.link.world }
    }

    #[cfg_attr(gpu, inline(always))]
    fn sums(&self) -> Area {
        Area { start: self.addends().start + self.params.sums, senders: 1 }
    }

    /// A cell's number among its owner's, and that owner.
    #[cfg_attr(gpu, inline(always))]
    fn owned(&self, cell: u32) -> (u32, u32) {
        let (run, owner) = self.params.world.split(cell / WARP_SIZE);
        (run * WARP_SIZE + cell % WARP_SIZE, owner)
    }

    /// # Safety
    /// The whole grid calls this, having published.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn sum_own_cells<T: Element>(&self) {
        let (link, cells) = (&self.params.link, self.params.rows.shape.total_packs());
        // Blocks take the runs in turn, so that few of them still use many multiprocessors.
        let mut run =
            thread::thread_idx_x() / WARP_SIZE * thread::grid_dim_x() + thread::block_idx_x();
        // SAFETY: the areas have every cell of the message.
        unsafe {
            loop {
                hint::no_unroll();
                let cell = (run * link.world + link.rank) * WARP_SIZE + lane_id();
                if cell >= cells {
                    return;
                }
                let addends = self.addends().cell::<T>(link.local, run * WARP_SIZE + lane_id());
                let sum =
                    addends.sum::<T, ANY_WORLD>((link, &self.handshake), NOBODY, T::Pack::zeroed());
                if !self.handshake.has_failed() {
                    self.sums().send_to_peers::<T>((link, link.world), (cell, 0), sum);
                    if !link.has_multicast() {
                        self.sums().cell::<T>(link.local, cell).fill::<T>(0, sum);
                    }
                }
                addends.empty::<T, ANY_WORLD>(NOBODY);
                run += thread::num_threads() / WARP_SIZE;
            }
        }
    }
}

impl<T: Element> Source<T> for Exchange<'_> {
    const PUBLISHES: bool = true;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the caller vouches for the slot.
        unsafe { self.params.input.load_if_given::<T>(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        let LamportParams { link, signature, phases, .. } = self.params;
        let (signature, sends) = (*signature as u32, *phases != Phases::FINISH);
        // SAFETY: the kernel before has finished.
        unsafe { self.handshake.begin(link, link.world, signature, sends) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn publish(&self, at: PackCoord, addend: T::Pack) {
        let (link, (cell, owner)) = (&self.params.link, self.owned(at.pack_index));
        if !self.handshake.has_failed() & (self.params.phases != Phases::FINISH) {
            // SAFETY: the caller vouches for the cell, which its owner's slot has.
            unsafe {
                self.addends().cell::<T>(link.workspace(owner), cell).fill::<T>(link.rank, addend)
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn published(&self) -> bool {
        let LamportParams { link, phases, .. } = self.params;
        // SAFETY: the whole grid is here, and past the barrier this block has read its state.
        unsafe {
            thread::sync_threads();
            if *phases != Phases::EXCHANGE {
                self.handshake.count_it(link);
            }
            self.handshake.await_unwatched(link);
            if *phases != Phases::FINISH {
                self.sum_own_cells::<T>();
            }
            if *phases == Phases::EXCHANGE {
                self.handshake.confirm(link);
            }
        }
        *phases != Phases::EXCHANGE
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete(&self, at: PackCoord, _: T::Pack) -> T::Pack {
        // An owner may be late for want of another rank's addend. That wait should expire first,
        // and name the right rank.
        let DeviceComm { timeout_ns, local, .. } = self.params.link;
        let patient = DeviceComm {
            timeout_ns: timeout_ns.saturating_add(timeout_ns / 8),
            ..self.params.link
        };
        let (cell, (_, owner)) =
            (self.sums().cell::<T>(local, at.pack_index), self.owned(at.pack_index));
        // SAFETY: the caller vouches for the cell.
        unsafe { cell.receive::<T>((&patient, &self.handshake), owner) }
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
        // SAFETY: the caller vouches for the cell.
        unsafe {
            self.sums().cell::<T>(self.params.link.local, at.pack_index).empty::<T, 1>(NOBODY)
        }
    }
}
