//! Sums and maxima over a row, whose result every thread of the team gets.
//!
//! The order of a sum depends on the row's length alone. Each run of 32 packs, a *tile*, is summed
//! by a butterfly. Lane `l` then adds tiles `l`, `l + 32`, ... in turn, and a second butterfly
//! joins the lanes. Tiles past the row's end are +0 and change nothing, so neither the team's size
//! nor its split into blocks shows in the result.
//!
//! Each warp sends its tile straight to every block of the team, which costs one hop and no fence.
//! Rounds alternate between two sets of cells: nobody can start round `n + 2` before everybody has
//! sent in round `n + 1`, and so has read round `n`.

use warpweld_simt::math::max_magnitude_or_nan;
use warpweld_simt::mbarrier::MBarrier;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_reduce_max, warp_shuffle_xor};
use warpweld_simt::{arch, cluster, thread};

use super::{RowGroup, RowParams};

const BARRIER_BYTES: u32 = 8;
const CELL_BYTES: u32 = 4;

/// The shared memory that a team of `members` threads needs to cover a row in `turns` steps.
pub const fn shared_bytes(members: u32, turns: u32) -> u32 {
    2 * (BARRIER_BYTES + members / WARP_SIZE * turns * CELL_BYTES)
}

/// A thread's state in its team's reductions.
pub struct Reducer {
    /// Blocks that take part: more than one only in a cluster.
    blocks: u32,
    round: u32,
}

impl Reducer {
    /// Sets up the team's barriers. It reads no device memory, so it may come before the wait for
    /// the previous kernel.
    ///
    /// # Safety
    /// The whole grid calls this, and then passes it to a walk. If the rows need reductions, a team
    /// is a cluster and has [`shared_bytes`] in each block.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new(rows: &RowParams) -> Self {
        let clustered = arch::has_sm90() && rows.reduces();
        let reducer =
            Self { blocks: if clustered { 1 << rows.shape.log2_group_ctas } else { 1 }, round: 0 };
        if reducer.blocks > 1 {
            // SAFETY: the caller's duty.
            unsafe {
                if thread::thread_idx_x() == 0 {
                    Self::barrier(0).init();
                    Self::barrier(1).init();
                }
                cluster::arrive_relaxed();
            }
        }
        reducer
    }

    /// Waits until every block of the team can be sent to.
    ///
    /// # Safety
    /// The whole grid calls this, once.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn connect(&self) {
        if self.blocks > 1 {
            // SAFETY: all threads arrived in `new`.
            unsafe { cluster::wait() };
        }
    }

    /// Contributes this thread's term for its pack of `turn`.
    ///
    /// # Safety
    /// The whole team calls this for each turn from 0, and then [`Self::sum`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn add(&self, group: RowGroup, turn: u32, term: f32) {
        // SAFETY: the caller's duty.
        unsafe { self.send(group.pack(turn) / WARP_SIZE, butterfly_sum(term)) };
    }

    /// The sum of all terms of `turns` turns.
    ///
    /// # Safety
    /// See [`Self::add`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn sum(&mut self, group: RowGroup, turns: u32) -> f32 {
        // SAFETY: the caller's duty.
        unsafe { butterfly_sum(self.collect(turns * group.members / WARP_SIZE, |a, b| a + b)) }
    }

    /// The largest of the team's magnitudes, or NaN if one of them is. None has its sign bit set.
    ///
    /// # Safety
    /// The whole team calls this.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn max(&mut self, group: RowGroup, magnitude: f32) -> f32 {
        // SAFETY: the caller's duty.
        unsafe {
            // Magnitudes are ordered as their bits are, and NaN is above them all.
            let in_warp = |value: f32| f32::from_bits(warp_reduce_max(value.to_bits()));
            self.send(group.member / WARP_SIZE, in_warp(magnitude));
            in_warp(self.collect(group.members / WARP_SIZE, max_magnitude_or_nan))
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn barrier(round: u32) -> MBarrier {
        MBarrier(SharedPtr::base().offset(round % 2 * BARRIER_BYTES))
    }

    #[cfg_attr(gpu, inline(always))]
    fn cell(&self, tile: u32) -> SharedPtr {
        SharedPtr::base().offset(2 * BARRIER_BYTES + (2 * tile + self.round % 2) * CELL_BYTES)
    }

    /// # Safety
    /// The warp agrees on `value`, and is the only one to send this tile in this round.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn send(&self, tile: u32, value: f32) {
        // SAFETY: every block reads the cell only in `collect`, and does not exit before.
        unsafe {
            if self.blocks == 1 {
                if lane_id() == 0 {
                    self.cell(tile).store_f32(value);
                }
            } else if lane_id() < self.blocks {
                Self::barrier(self.round).send_f32(lane_id(), self.cell(tile), value);
            }
        }
    }

    /// Waits for the round's tiles, and folds those of this lane.
    ///
    /// # Safety
    /// The whole team calls this, having sent exactly `tiles` tiles.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn collect(&mut self, tiles: u32, fold: impl Fn(f32, f32) -> f32) -> f32 {
        let (mut tile, mut result) = (lane_id(), 0.0);
        // SAFETY: the caller's duty.
        unsafe {
            if self.blocks == 1 {
                thread::sync_threads();
            } else {
                let barrier = Self::barrier(self.round);
                if thread::thread_idx_x() == 0 {
                    barrier.arrive_expecting(tiles * CELL_BYTES);
                }
                // No deadline: a cluster runs together, and its threads' own waits are bounded.
                while !barrier.try_wait(self.round / 2 % 2) {
                    thread::spin_loop();
                }
            }
            while tile < tiles {
                result = fold(result, self.cell(tile).load_f32());
                tile += WARP_SIZE;
            }
        }
        self.round = self.round.wrapping_add(1);
        result
    }
}

/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn butterfly_sum(mut value: f32) -> f32 {
    for step in 0..WARP_SIZE.ilog2() {
        // SAFETY: the caller's duty.
        value += unsafe { warp_shuffle_xor(value, 1 << step) };
    }
    value
}
