//! The chunk scan's entry point: a multistage `cp.async` mainloop, and then the epilogue.

use warpweld_simt::async_copy;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::sync_threads;

use super::params::{ChunkScanParams, STAGES};
use super::work_tile::Job;
use crate::element::Half;
use crate::tile::Sums;

/// # Safety
/// The operands are as their types say. There is a block of [`THREADS`] with [`SHARED_BYTES`] for each
/// pair, group, run of [`ROWS`] and slot. `TWIN` is 0, or else a head has an even number of units, and
/// the later twins have at most that many squares of channels: 1 or 4.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn chunk_scan<T: Half, const TWIN: usize>(params: &ChunkScanParams) {
    follow_predecessor();
    // SAFETY: the caller's duty. A step's barrier shows its copies, and frees the stage before it.
    unsafe {
        let (job, failed) = Job::<T, TWIN>::find(params);
        if job.first_row >= job.length {
            return;
        }
        if failed {
            return job.store_nan();
        }
        let mut sums = [Sums::ZERO; 2];
        for next in 0..job.last_step + STAGES {
            no_unroll();
            let job = job.afresh(next);
            // The next turn waits for these loads, which the first copies must not.
            let later = if next >= STAGES - 1 { job.own_logarithms() } else { [[0.0; 2]; 2] };
            async_copy::wait::<{ STAGES - 2 }>();
            sync_threads();
            job.copy(next);
            async_copy::commit();
            match next.checked_sub(STAGES - 1) {
                Some(step) if step < job.state_steps => job.add_states(step, later, &mut sums),
                Some(step) if step < job.last_step => job.add_tokens(step, later, &mut sums),
                _ => (),
            }
        }
        job.afresh(job.last_step).finish(sums);
    }
}
