//! Barriers across ranks, at the start and the end of a kernel.
//!
//! Each is a [handshake](super::header). None is in the middle, so no block ever waits for another of its own grid. A link carries one
//! word for each barrier and no atomic (which PCIe may lack), and the ranks' grids need not match.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::{grid, hint, thread};

use super::header::Tag;
use super::workspace::ARRIVALS;
use super::{DeviceComm, OUT_OF_STEP, Outputs};
use crate::choices;

choices! {
    /// Whether a kernel first waits until all ranks have finished their earlier work, and where that
    /// work may have stored. Every block waits, so the grid must leave room for other ranks on this GPU.
    EntryBarrier {
        /// It does not wait.
        NONE = 0,
        /// In the rank's own memory, where a finished kernel's stores have landed.
        AFTER_OWN_STORES = 1,
        /// On peers too, so the signal has to wait for those.
        AFTER_PUSHES = 2,
    }
}

/// Which barriers a kernel has.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Barriers {
    /// The one at its start.
    pub entry: EntryBarrier,
    /// 1 if it lasts until all ranks have done their share of it. Only one block waits.
    pub exit: u32,
    /// Stands for the call, and must be the same on all ranks.
    pub signature: u32,
    /// Whether memory is also reached through a multicast view.
    pub aliased: u32,
}

/// A kernel between its barriers.
pub(super) struct BarrierGuard<'a> {
    link: &'a DeviceComm,
    barriers: &'a Barriers,
    /// How many handshakes this rank has made, these barriers among them.
    pub passed: u32,
    /// If not, peers' memory must be left alone. Blocks may differ on this.
    pub healthy: bool,
}

impl Barriers {
    /// Waits for the kernel before. This rank's own memory may be read from here on.
    ///
    /// # Safety
    /// As for [`DeviceComm`]. The whole grid calls this, then [`BarrierGuard::enter`] and [`BarrierGuard::leave`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn approach<'a>(&'a self, link: &'a DeviceComm) -> BarrierGuard<'a> {
        grid::wait_for_predecessor();
        // SAFETY: the kernel before has finished. No count changes before its block has read it.
        let state = unsafe { link.header().block_state(thread::block_idx_x()) };
        BarrierGuard { link, barriers: self, passed: state.count, healthy: !state.poisoned }
    }
}

impl BarrierGuard<'_> {
    /// Passes the entry barrier, or else just the block's own.
    ///
    /// # Safety
    /// See [`Barriers::approach`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn enter(&mut self) {
        let Barriers { entry, exit, aliased, .. } = *self.barriers;
        // SAFETY: the caller's duty.
        unsafe {
            if entry == EntryBarrier::NONE {
                // The last handshake may have been no barrier, and so have had no alias fence.
                if (aliased != 0) & (thread::thread_idx_x() == 0) {
                    thread::alias_fence();
                }
                thread::sync_threads();
            } else {
                self.meet(thread::block_idx_x() == 0, entry == EntryBarrier::AFTER_PUSHES);
                if exit == 0 {
                    self.link.header().advance_with_whole_grid(self.passed);
                }
            }
        }
        if exit == 0 {
            grid::launch_dependents();
        }
    }

    /// Passes the exit barrier, on the block that finishes last. If the call has failed, this fills its
    /// outputs with NaN, after whatever the kernel has stored there.
    ///
    /// # Safety
    /// See [`Barriers::approach`]. The outputs are writable.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn leave(mut self, outputs: &Outputs) {
        let Self { link, barriers, .. } = self;
        let (me, others) = (thread::thread_idx_x(), thread::grid_dim_x() - 1);
        let (arrivals, entered) =
            (link.local.offset::<u32>(ARRIVALS), barriers.entry != EntryBarrier::NONE);
        // SAFETY: the whole block is here, and `sync_threads_or` gives it one answer.
        unsafe {
            // Without an entry barrier all blocks agree on their health, so one can fill for all.
            if barriers.exit != 0 || !(entered || self.healthy) {
                thread::sync_threads();
                let last =
                    me == 0 && (others == 0 || arrivals.increment_acq_rel_gpu(others) == others);
                if !thread::sync_threads_or(last) {
                    return;
                }
                // Another block may have given up at the entry, and left its share undone.
                if entered {
                    self.healthy &= !link.header().is_poisoned();
                }
                self.meet(true, true);
                link.header().store_counts(self.passed, me, thread::block_dim_x());
            }
            if !self.healthy {
                hint::stop_race_check();
                thread::sync_threads();
                for index in 0..outputs.len() {
                    outputs[index].fill_with_nan();
                }
            }
        }
    }

    /// # Safety
    /// The whole block calls this, and one block of the grid `signals`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn meet(&mut self, signals: bool, releases: bool) {
        let Self { link, barriers, healthy, .. } = *self;
        self.passed = self.passed.wrapping_add(1);
        let tag = Tag::new(self.passed, barriers.signature);
        // A rank that signals itself also puts its alias fence before its own other blocks.
        let peers = if healthy { link.world - u32::from(barriers.aliased == 0) } else { 0 };
        let (mut failed, mut status) = (!healthy, None);
        // SAFETY: the whole block is here. A step below `peers` names a rank.
        unsafe {
            for_steps(if signals { peers } else { 0 }, |step| {
                let to = link.peer(step).flag(tag, link.rank);
                if barriers.aliased != 0 {
                    thread::alias_fence();
                }
                if releases || barriers.aliased != 0 {
                    to.store_release_sys(tag.0);
                } else {
                    to.store_relaxed_sys(tag.0);
                }
            });
            for_steps(peers, |step| {
                let sender = link.rank_after(step);
                let from = link.header().flag(tag, sender);
                // Only barriers store a rank's own flag, so that may hold a tag of any age.
                let has_arrived =
                    |seen: u32| (seen == tag.0) | tag.has_arrived(seen) & (sender != link.rank);
                let awaited = |seen: &u32| (!has_arrived(*seen)).then_some(sender);
                let mut seen = from.load_acquire_sys();
                if link.wait(&mut seen, awaited, |seen| *seen = from.load_acquire_sys(), || None)
                    && seen != tag.0
                {
                    status = Some(tag.status(seen, sender));
                }
                failed |= seen != tag.0;
            });
            self.healthy = !thread::sync_threads_or(failed);
            if self.healthy {
                return;
            }
            // Any sooner, and the tags that tell the peers the same might never be sent.
            if let Some(status) = status.filter(|status| signals | (status & OUT_OF_STEP == 0)) {
                link.header().poison(link.status, status);
            }
            // A late peer must not pass this barrier, because what it has read here is about to be spoilt.
            if !thread::sync_threads_or(status.is_some()) && signals {
                for_steps(peers, |step| {
                    link.peer(step).flag(tag, link.rank).store_relaxed_sys(tag.withdrawn());
                    thread::system_fence();
                });
            }
        }
    }
}

/// Deals the steps to the other ranks out among the block's threads.
#[cfg_attr(gpu, inline(always))]
fn for_steps(steps: u32, mut visit: impl FnMut(u32)) {
    let mut step = thread::thread_idx_x();
    while step < steps {
        hint::no_unroll();
        visit(step);
        step += thread::block_dim_x();
    }
}
