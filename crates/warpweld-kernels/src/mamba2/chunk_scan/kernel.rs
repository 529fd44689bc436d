//! The chunk scan's entry point: a multistage `cp.async` mainloop, and then the epilogue.

use warpweld_simt::async_copy;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::sync_threads;

use super::params::{ChunkScanParams, STAGES};
use super::work_tile::WorkTile;
use crate::element::Half;
use crate::tile::Accumulator;

/// # Safety
/// The operands are as their types say. There is a block of [`THREADS`] with [`SHARED_BYTES`] for each
/// pair, group, run of [`ROWS`] and slot. `TAIL_FRAGS` is 0, or else a head has an even number of units, and
/// the later twins have at most that many squares of channels: 1 or 4.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn chunk_scan<T: Half, const TAIL_FRAGS: usize>(params: &ChunkScanParams) {
    follow_predecessor();
    // SAFETY: the caller's duty. A step's barrier shows its copies, and frees the stage before it.
    unsafe {
        let (work_tile, failed) = WorkTile::<T, TAIL_FRAGS>::find(params);
        if work_tile.first_row >= work_tile.length {
            return;
        }
        if failed {
            return work_tile.store_nan();
        }
        let mut acc = [Accumulator::ZERO; 2];
        for next in 0..work_tile.last_step + STAGES {
            no_unroll();
            let work_tile = work_tile.afresh(next);
            // The next turn waits for these loads, which the first copies must not.
            let later = if next >= STAGES - 1 { work_tile.row_cumsums() } else { [[0.0; 2]; 2] };
            async_copy::wait::<{ STAGES - 2 }>();
            sync_threads();
            work_tile.load_stage(next);
            async_copy::commit();
            match next.checked_sub(STAGES - 1) {
                Some(step) if step < work_tile.state_steps => {
                    work_tile.add_states(step, later, &mut acc)
                }
                Some(step) if step < work_tile.last_step => {
                    work_tile.add_tokens(step, later, &mut acc)
                }
                _ => (),
            }
        }
        work_tile.afresh(work_tile.last_step).epilogue(acc);
    }
}
