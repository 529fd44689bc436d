//! Gates a warp's two accumulators, and stores them through shared memory.

use warpweld_simt::arch::has_sm90;
use warpweld_simt::warp::sync_warp;

use super::work_tile::Job;
use crate::element::Half;
use crate::recurrent::math::silu;
use crate::tile::{Sums, TILE};

impl<T: Half, const TWIN: usize> Job<'_, T, TWIN> {
    /// Gates the sums, and stores them through the tiles that `z` came in.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish(&self, mut sums: [Sums; 2]) {
        for piece in 0..2 {
            let (half, owner, strip) = (self.half(piece), self.owner(piece), self.strip(piece));
            let tile = self.stage(self.last_step).after(2 * half + owner);
            let owner =
                Self { first_channel: self.first_channel ^ (TILE * (owner ^ self.side)), ..*self };
            // SAFETY: see the type. No other warp uses these strips.
            unsafe {
                if self.params.z.is_given() {
                    // From `sm_90` on, storing the rows needs the same addresses anyway.
                    let z = if has_sm90() {
                        tile.rows(strip)
                    } else {
                        tile.rows_afresh(strip, self.last_step)
                    };
                    self.update(&mut sums, piece, |pair, at, sum| sum * silu(z.get(pair)[at]));
                    sync_warp();
                }
                let rounded = sums[piece].round();
                tile.set_rows(strip, rounded);
                sync_warp();
                if rounded.may_be_non_finite() {
                    owner.recompute(tile, strip, self.first_row + TILE * half);
                    sync_warp();
                }
                owner.unit(&self.params.y, self.first_row + TILE * half).drain(tile, strip);
            }
        }
    }
}
