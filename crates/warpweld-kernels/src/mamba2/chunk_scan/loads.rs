//! Starts the `cp.async` loads of a step's operands.

use warpweld_simt::async_copy;
use warpweld_simt::global::DevPtr;
use warpweld_simt::warp::lane_id;

use super::params::ChunkScanParams;
use super::work_tile::WorkTile;
use crate::element::Half;
use crate::tile::{GlobalTile, TILE};

impl<T: Half, const TAIL_FRAGS: usize> WorkTile<'_, T, TAIL_FRAGS> {
    /// Starts this warp's loads for one step: `C` and `Os`, or `CB` and `x` with `dA` and `dc`, or
    /// `z`. Past the last step, nothing is loaded.
    ///
    /// # Safety
    /// The whole warp calls this, after a barrier that frees the step's stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_stage(&self, step: u32) {
        let ChunkScanParams { chunk, state_size, channels, .. } = *self.params;
        let dense = |base: DevPtr<u8>, index: u64, rows: u32, columns: u32| {
            let row_bytes = 2 * u64::from(columns);
            GlobalTile {
                base: base.offset(index * u64::from(rows) * row_bytes),
                row_bytes,
                rows,
                columns,
            }
        };
        let own_rows = self.first_row + TILE * self.warpgroup;
        let [left, right] = if step < self.state_steps {
            let c = self.params.c.global_tile(self.token, self.group, self.length, state_size);
            let os = dense(self.params.os, self.head_index(), state_size, channels);
            let os = GlobalTile { columns: self.channels, ..os }.right(self.first_channel);
            [c.down(own_rows).right(TILE * step), os.down(TILE * step)]
        } else if step < self.last_step {
            let column = TILE * (step - self.state_steps);
            if self.warp == 0 {
                let vector = if lane_id() < 16 { self.params.da } else { self.params.dc };
                let from = self.vector(vector).at(column + 4 * (lane_id() % 16)).cast();
                // SAFETY: the stage is free, and the chunk has these columns of `dA` and `dc`,
                // which are aligned.
                unsafe {
                    async_copy::copy_or_zero(self.vectors(step).offset(16 * lane_id()), from, true)
                }
            }
            let cb = dense(self.params.cb, self.group_index(), chunk, chunk);
            let cb = GlobalTile { rows: self.length, columns: own_rows + TILE, ..cb };
            [cb.down(own_rows).right(column), self.head_tile(&self.params.x, column)]
        } else if step == self.last_step && self.params.z.is_given() {
            [0, TILE].map(|row| self.head_tile(&self.params.z, self.first_row + row))
        } else {
            return;
        };
        // SAFETY: the stage is free, each warp loads its own warp tiles, and both matrices are cut
        // off at the edges of their tensors.
        unsafe {
            // A tile of `CB` that lies wholly above the diagonal is never read, so it is not
            // loaded.
            if step == self.last_step || left.columns > 0 {
                left.load_async(self.stage(step).after(self.warpgroup), self.warp);
            }
            let tile = self.stage(step).after(2 + self.warpgroup);
            if self.is_narrow(0) && (self.warpgroup == 1) & right.is_aligned() {
                right.load_fragment_async(tile, self.warp);
            } else {
                right.load_async(tile, self.warp);
            }
        }
    }
}
