//! The chunk scan alone: `y = exp(dA) (C Os) + M x + D x`, from the earlier stages' results.
//!
//! A block takes 128 rows of a chunk, for two *units* of one group, each up to 64 channels of a head.
//! The units share the left operands, `C` and `CB`. A warp makes two *pieces* of 16 x 64:
//!
//! - of one unit, a strip from each end of the rows, so that all have the same share of the triangle;
//! - or, if the units are *twins* of one head, one strip of both, which have the same `M`.
//!
//! `M` is rounded to bf16 for bf16 activations, and to TF32 for f16 ones, whose own range it can leave.

mod copies;
mod exact;
mod job;
mod sums;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::async_copy;
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::sync_threads;

use super::errors::{BadEntry, Errors};
use super::layer::Heads;
use super::sequences::{are_ordered, last_where};
use crate::batch::Divisor;
use crate::element::Half;
use crate::tile::{Sums, TILE, TILE_BYTES};
use job::Job;

/// Rows that a block takes, which is also the threads for each of its units.
pub const ROWS: u32 = 2 * TILE;
/// Threads in a block.
pub const THREADS: u32 = 2 * ROWS;
/// The longest chunk.
pub const LONGEST_CHUNK: u32 = 2 * ROWS;
const STAGES: u32 = 3;
/// For each unit, a half of the left operand's rows and its own right operand.
const STAGE_TILES: u32 = 4;
const VECTOR_BYTES: u32 = 4 * TILE;
/// Beside its tiles, a stage has each unit's `dA` and `dc` for its columns.
const STAGE_BYTES: u32 = STAGE_TILES * TILE_BYTES + 4 * VECTOR_BYTES;
/// A block's shared memory, which is all that the smallest GPUs allow.
pub const SHARED_BYTES: u32 = STAGES * STAGE_BYTES;

/// The parameters of [`chunk_scan`], under the names that they have in the formula.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct ChunkScanParams {
    pub x: Heads,
    pub c: Heads,
    pub z: Heads,
    pub y: Heads,
    /// Dense, by slot, head, N and P.
    pub os: DevPtr<u8>,
    /// Dense, by slot, group, row and column.
    pub cb: DevPtr<u8>,
    /// Dense, by slot, head and row. So is `dc`. Both are aligned to 16 bytes.
    pub da: DevPtr<u32>,
    pub dc: DevPtr<u32>,
    pub d: DevPtr<u32>,
    /// Each sequence's length if the batch is padded, and else their running totals.
    pub last_token_ids: DevPtr<u32>,
    pub errors: Errors,
    pub sequences: u32,
    pub tokens: u32,
    /// Rows for each sequence of a padded batch, or 0.
    pub padded_length: u32,
    /// Rows in a chunk: [`ROWS`] or [`LONGEST_CHUNK`].
    pub chunk: u32,
    pub heads_in_group: u32,
    pub channels: u32,
    pub state_size: u32,
    pub units_in_head: Divisor,
    /// Blocks for the same rows of one group.
    pub pairs: Divisor,
    pub groups: Divisor,
}

impl ChunkScanParams {
    /// The first token of the chunk in a slot, how many it has, and whether a bad entry has made its
    /// outputs NaN. A padded sequence with a bad length gets all its rows. Bad running totals make the
    /// batch one sequence, so that every row is reached.
    ///
    /// # Safety
    /// The whole block calls this. There is a number for each sequence, and a padded batch has rows for
    /// the slot.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn tokens_of(&self, slot: u32) -> (u32, u32, bool) {
        // SAFETY: the caller's duty.
        let entry = |sequence| unsafe { self.last_token_ids.at(sequence).load() };
        // SAFETY: the records outlive the launch.
        let report = |kind, sequence, value| unsafe { self.errors.report(kind, sequence, value) };
        let chunks = |tokens: u32| (tokens + self.chunk - 1) >> self.chunk.trailing_zeros();
        // SAFETY: the caller's duty.
        let has_ordered_ends = || unsafe {
            let report = |sequence, end| report(BadEntry::End, sequence, end);
            are_ordered(self.last_token_ids, self.sequences, self.tokens, report)
        };
        let (start, end, first_slot, failed) = if self.padded_length > 0 {
            let each = chunks(self.padded_length);
            let (sequence, start) = (slot / each, slot / each * self.padded_length);
            let length = entry(sequence);
            let failed = length > self.padded_length;
            if failed {
                report(BadEntry::Length, sequence, length);
            }
            (start, start + length.min(self.padded_length), sequence * each, failed)
        } else if has_ordered_ends() {
            let start = |sequence: u32| if sequence == 0 { 0 } else { entry(sequence - 1) };
            let first_slot = |sequence: u32| (chunks(start(sequence)) + sequence).saturating_sub(1);
            let sequence = last_where(self.sequences, |sequence| first_slot(sequence) <= slot);
            (start(sequence), entry(sequence), first_slot(sequence), false)
        } else {
            (0, self.tokens, 0, true)
        };
        let token = start.saturating_add((slot - first_slot).saturating_mul(self.chunk));
        (token, end.saturating_sub(token).min(self.chunk), failed)
    }
}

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
