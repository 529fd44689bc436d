//! The chunk scan's sizes and parameters, and which tokens each chunk slot holds.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::recurrent::errors::{BadEntry, ErrorRecords};
use crate::recurrent::sequences::{are_ordered, last_where};
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{TILE, TILE_BYTES};

/// Rows that a block takes, which is also the threads for each of its units.
pub const ROWS: u32 = 2 * TILE;
/// Threads in a block.
pub const THREADS: u32 = 2 * ROWS;
/// The longest chunk.
pub const MAX_CHUNK: u32 = 2 * ROWS;
pub(super) const STAGES: u32 = 3;
/// For each unit, a half of the left operand's rows and its own right operand.
pub(super) const STAGE_TILES: u32 = 4;
pub(super) const VECTOR_BYTES: u32 = 4 * TILE;
/// Beside its tiles, a stage has each unit's `dA` and `dc` for its columns.
pub(super) const STAGE_BYTES: u32 = STAGE_TILES * TILE_BYTES + 4 * VECTOR_BYTES;
/// A block's shared memory, which is all that the smallest GPUs allow.
pub const SHARED_BYTES: u32 = STAGES * STAGE_BYTES;

/// The parameters of [`chunk_scan`](super::chunk_scan), under the names that they have in the formula.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct ChunkScanParams {
    pub x: HeadTensor,
    pub c: HeadTensor,
    pub z: HeadTensor,
    pub y: HeadTensor,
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
    pub errors: ErrorRecords,
    pub sequences: u32,
    pub tokens: u32,
    /// Rows for each sequence of a padded batch, or 0.
    pub padded_length: u32,
    /// Rows in a chunk: [`ROWS`] or [`MAX_CHUNK`].
    pub chunk: u32,
    pub heads_per_group: u32,
    pub channels: u32,
    pub state_size: u32,
    pub tiles_per_head: Divisor,
    /// Blocks for the same rows of one group.
    pub tile_pairs: Divisor,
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
    pub(super) unsafe fn tokens_of(&self, slot: u32) -> (u32, u32, bool) {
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
