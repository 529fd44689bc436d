//! The chunk scan's entry point: a multistage `cp.async` mainloop, and then the epilogue.

use warpweld_simt::async_copy;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::sync_threads;

use super::params::{ChunkScanParams, STAGES};
use super::work_tile::WorkTile;
use crate::element::Half;
use crate::tile::Accumulator;

/// Runs the chunk scan.
///
/// # Safety
/// - Every pointer in `params` that is not null is valid for the shape that its field describes.
/// - A CTA has [`THREADS`](super::THREADS) threads, and [`SHARED_BYTES`](super::SHARED_BYTES) of
///   shared memory.
/// - The grid has a CTA for each pair of head tiles, each group, each [`ROWS`](super::ROWS) rows
///   and each chunk slot.
/// - `TAIL_FRAGS` is 0, 1 or 4. If it is not 0, a head has an even number of head tiles, and the
///   second of each pair has at most that many fragments of channels.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn chunk_scan<T: Half, const TAIL_FRAGS: usize>(params: &ChunkScanParams) {
    follow_predecessor();
    // SAFETY: the operands are valid, and the whole CTA has the same chunk, so it returns or loops
    // together. Each step's barrier publishes that step's loads, and frees the stage of the step
    // before.
    unsafe {
        let (work_tile, failed) = WorkTile::<T, TAIL_FRAGS>::find(params);
        if work_tile.first_row >= work_tile.length {
            return;
        }
        if failed {
            return work_tile.store_nan();
        }
        let mut acc = [Accumulator::ZERO; 2];
        for load_step in 0..work_tile.last_step + STAGES {
            no_unroll();
            let work_tile = work_tile.afresh(load_step);
            // These loads are skipped until a step needs them, so that the first `cp.async` loads
            // do not wait for them.
            let row_cumsum =
                if load_step >= STAGES - 1 { work_tile.row_cumsums() } else { [[0.0; 2]; 2] };
            async_copy::wait::<{ STAGES - 2 }>();
            sync_threads();
            work_tile.load_stage(load_step);
            async_copy::commit();
            match load_step.checked_sub(STAGES - 1) {
                Some(step) if step < work_tile.state_steps => {
                    work_tile.add_states(step, row_cumsum, &mut acc)
                }
                Some(step) if step < work_tile.last_step => {
                    work_tile.add_tokens(step, row_cumsum, &mut acc)
                }
                _ => (),
            }
        }
        work_tile.afresh(work_tile.last_step).epilogue(acc);
    }
}
