//! Starts to bring a step's states to the L2 cache, from an earlier kernel or from an earlier CTA.
//!
//! A step is bound by memory, which the short kernels before it leave idle.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::hint::afresh;
use warpweld_simt::thread::{block_idx_x, grid_dim_x, thread_idx_x};

use super::sequences::Sequences;
use super::states::Pool;
use crate::batch::Divisor;

/// The first `bytes` of each slot of a pool, of which each CTA of a sequence takes `cta_bytes`. Both are
/// multiples of 16, and the slots are aligned to that.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct PoolParts {
    pub pool: Pool,
    pub bytes: u32,
    pub cta_bytes: u32,
}

/// The work of the CTAs that start a grid and only prefetch. It is all zeros if there are none.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StatePrefetch {
    /// The rings and the states.
    pub pools: [PoolParts; 2],
    /// The number of CTAs for each sequence.
    pub sequence_ctas: Divisor,
    /// The number of CTAs.
    pub ctas: u32,
}

impl StatePrefetch {
    /// Does the work of one CTA. It need not wait for the previous kernel, because a wrong guess of a slot
    /// only wastes the prefetch.
    ///
    /// # Safety
    /// The pools and the tables are valid, `cta` is below `ctas`, and the tables have its sequence.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn run(&self, tables: &Sequences, cta: u32) {
        if thread_idx_x() != 0 {
            return;
        }
        let (index, part) = self.sequence_ctas.split(cta);
        // SAFETY: the tables have the sequence, and only a part of a slot that the pool has is prefetched.
        unsafe {
            let slot = tables.guess_slot(index);
            for PoolParts { pool, bytes, cta_bytes } in self.pools {
                let first = part * cta_bytes;
                if (slot < pool.slots) & (first < bytes) {
                    pool.slot(slot).at(first).prefetch_bytes(cta_bytes.min(bytes - first));
                }
            }
        }
    }
}

impl Sequences {
    /// Starts to load the slot of the CTA that comes `distance` later in the grid. Returns that slot, and a function
    /// which passes it to `prefetch` with that CTA's [position](Self::find_cta), in one thread.
    ///
    /// A CTA on a deferred or a 16-bit state has its loads in flight for too little of its life to keep the memory busy.
    ///
    /// # Safety
    /// The tables are valid, and have every sequence of the grid.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn look_ahead(
        &self,
        later_ctas: Divisor,
        distance: u32,
        prefetch: impl Fn(u32, u32),
    ) -> (u32, impl Fn(u32)) {
        let later = afresh(block_idx_x() + distance, thread_idx_x());
        let (index, cta) = self.find_cta(later_ctas, later.min(grid_dim_x() - 1));
        let null_slot = self.null_slot;
        // SAFETY: the grid has that CTA, so the tables have its sequence.
        let slot = unsafe { self.raw_slot(self.read_slots, index, 0) };
        (
            slot,
            #[cfg_attr(gpu, inline(always))]
            move |slot| {
                if (thread_idx_x() == 0) & (later < grid_dim_x()) & (slot != null_slot) {
                    prefetch(cta, slot);
                }
            },
        )
    }

    /// The slot that a sequence will probably start from. The previous kernel may still be writing the table.
    ///
    /// # Safety
    /// The tables are valid, and `index` is below `count`.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn guess_slot(&self, index: u32) -> u32 {
        let table = self.read_slots;
        let entry = table.base.at(index * table.sequence_stride);
        // SAFETY: a table that was given has the sequence.
        let guess = unsafe { entry.peek_if(!table.base.is_null()) };
        if table.base.is_null() { index } else { guess }
    }
}
