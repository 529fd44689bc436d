//! Gates a warp's two accumulators, and stores them through shared memory.

use warpweld_simt::arch::has_sm90;
use warpweld_simt::warp::sync_warp;

use super::work_tile::WorkTile;
use crate::element::Half;
use crate::recurrent::math::silu;
use crate::tile::{Accumulator, TILE};

impl<T: Half, const TAIL_FRAGS: usize> WorkTile<'_, T, TAIL_FRAGS> {
    /// Gates the accumulators, and stores them through the tiles that `z` was loaded into.
    ///
    /// # Safety
    /// The whole warp calls this, after the barrier that publishes the last step's stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn epilogue(&self, mut acc: [Accumulator; 2]) {
        for part in 0..2 {
            let (half, owner, warp_tile) =
                (self.half(part), self.owner(part), self.warp_tile(part));
            let tile = self.stage(self.last_step).after(2 * half + owner);
            let owner = Self {
                first_channel: self.first_channel ^ (TILE * (owner ^ self.warpgroup)),
                ..*self
            };
            // SAFETY: the last step's stage has been published, and no other warp uses these warp
            // tiles of it. Stores to `y` stop at the sequence's end.
            unsafe {
                if self.params.z.is_given() {
                    // From `sm_90` on, `stmatrix` needs the same addresses below, so keeping them
                    // costs nothing.
                    let z = if has_sm90() {
                        tile.load_rows(warp_tile)
                    } else {
                        tile.load_rows_afresh(warp_tile, self.last_step)
                    };
                    self.update(&mut acc, part, |pair, at, sum| sum * silu(z.get(pair)[at]));
                    sync_warp();
                }
                let rounded = acc[part].round();
                tile.store_rows(warp_tile, rounded);
                sync_warp();
                if rounded.may_be_non_finite() {
                    owner.recompute(tile, warp_tile, self.first_row + TILE * half);
                    sync_warp();
                }
                owner
                    .head_tile(&self.params.y, self.first_row + TILE * half)
                    .store(tile, warp_tile);
            }
        }
    }
}
