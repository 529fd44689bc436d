//! The chunk scan's sizes and parameters, and which tokens each chunk slot holds.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::recurrent::errors::{BadEntry, ErrorRecords};
use crate::recurrent::sequences::{are_ordered, last_where};
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{TILE, TILE_BYTES};

/// The number of rows that a CTA takes. It is also the number of threads for each head tile.
pub const ROWS: u32 = 2 * TILE;
/// The number of threads in a CTA.
pub const THREADS: u32 = 2 * ROWS;
/// The most tokens in a chunk.
pub const MAX_CHUNK: u32 = 2 * ROWS;
pub(super) const STAGES: u32 = 3;
/// The number of tiles in a stage: the two halves of the A operand's rows, and the B operand of
/// each head tile.
pub(super) const STAGE_TILES: u32 = 4;
pub(super) const VECTOR_BYTES: u32 = 4 * TILE;
/// The size of a stage. After its tiles come each head tile's `dA` and `dc` for the step's columns.
pub(super) const STAGE_BYTES: u32 = STAGE_TILES * TILE_BYTES + 4 * VECTOR_BYTES;
/// The size of a CTA's shared memory, which is all that the smallest supported GPUs allow.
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
    /// The states that enter the chunks, contiguous as `[slots, heads, N, P]`.
    pub os: DevPtr<u8>,
    /// `C Bᵀ`, contiguous as `[slots, groups, chunk, chunk]`.
    pub cb: DevPtr<u8>,
    /// The cumulative sums of `A Δ`, contiguous as `[slots, heads, chunk]` and aligned to 16 bytes.
    pub da: DevPtr<u32>,
    /// The step sizes `Δ`, laid out as `da` is.
    pub dc: DevPtr<u32>,
    pub d: DevPtr<u32>,
    /// Each sequence's length if the batch is padded, or its end if the batch is packed.
    pub last_token_ids: DevPtr<u32>,
    pub errors: ErrorRecords,
    pub sequences: u32,
    pub tokens: u32,
    /// The number of rows for each sequence of a padded batch, or 0 if the batch is packed.
    pub padded_length: u32,
    /// The number of tokens in a chunk: [`ROWS`] or [`MAX_CHUNK`].
    pub chunk: u32,
    pub heads_per_group: u32,
    pub channels: u32,
    pub state_size: u32,
    pub tiles_per_head: Divisor,
    /// The number of pairs of head tiles in a group. Each pair has its own CTAs.
    pub tile_pairs: Divisor,
    pub groups: Divisor,
}

impl ChunkScanParams {
    /// Returns the first token of the chunk in a slot, the number of its tokens, and whether a bad
    /// entry makes its outputs NaN.
    ///
    /// A padded sequence with a bad length gets all of its rows. Bad ends turn a packed batch into
    /// one sequence, so that NaN reaches every row.
    ///
    /// # Safety
    /// The whole CTA calls this. `last_token_ids` has an entry for each sequence, the error records
    /// are allocated, and a padded batch has rows for the slot.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn tokens_of(&self, slot: u32) -> (u32, u32, bool) {
        // SAFETY: every index passed below is that of a sequence, and each sequence has an entry.
        let entry = |sequence| unsafe { self.last_token_ids.at(sequence).load() };
        // SAFETY: the error records outlive the launch.
        let report = |kind, sequence, value| unsafe { self.errors.report(kind, sequence, value) };
        let chunks = |tokens: u32| (tokens + self.chunk - 1) >> self.chunk.trailing_zeros();
        // SAFETY: the whole CTA takes the branch that calls this closure, and the table has
        // `sequences` entries.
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
