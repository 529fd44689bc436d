//! A chunked scan's tile scheduler: which tokens and channels a CTA takes, and where it stops to save the state.

use core::ops::Range;

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::async_copy;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::{block_dim_x, block_idx_x, sync_threads, thread_idx_x};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_reduce_max, warp_shuffle_idx};

use super::pipeline::Pipeline;
use super::sequences::{Batch, Sequence};
use super::states::Slot;
use super::tiling::{Scan, ScanOperands};
use crate::tile::TILE;

/// The lane's number, found again for each value of `counter` so that nothing that follows from it
/// holds a register through the mainloop.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn lane_afresh(counter: u32) -> u32 {
    afresh(thread_idx_x(), counter) % WARP_SIZE
}

/// What one CTA computes: one head tile, over a whole sequence or over one segment.
pub(crate) struct WorkTile {
    pub sequence: Sequence,
    pub head_tile: u32,
    pub head: u32,
    pub group: u32,
    pub first_channel: u32,
    /// If the sequence is split, the segment's index in the batch and its position in the sequence.
    pub segment: Option<(u32, u32)>,
    /// The CTA takes the tokens `from..to`, counted from the sequence's first.
    from: u32,
    to: u32,
}

/// A [`WorkTile`] packed into a single register, with one of its words in each lane.
///
/// Most words are needed only between spans, and the mainloop has no registers to spare. ptxas also
/// knows that a shuffle's result is uniform, so it does not treat the loops that these words bound
/// as divergent.
#[derive(Clone, Copy)]
pub(crate) struct PackedWorkTile(u32);

/// The number of words in a [`PackedWorkTile`].
const WORDS: usize = 11;

/// The tokens between two checkpoints, which the pipeline runs without a stop.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    /// The first token, counted from the batch's first.
    pub start: u32,
    pub length: u32,
    /// The entry of the checkpoint at which the span ends, or `None` if it ends the work tile.
    checkpoint: Option<u32>,
    /// Whether the span ends only to keep the [chunks fixed](Scan::HAS_FIXED_CHUNKS), and stores no state.
    is_silent: bool,
    /// The number of chunks that TMA loads. Those are only the full chunks, because TMA loads all
    /// 64 tokens and the tokens past the span's end may be NaN.
    tma_chunks: u32,
}

impl Span {
    #[cfg_attr(gpu, inline(always))]
    pub fn chunks(&self) -> u32 {
        self.length.div_ceil(TILE)
    }

    /// Whether TMA loads a chunk. This is false for a chunk that the span does not have.
    #[cfg_attr(gpu, inline(always))]
    pub fn uses_tma(&self, chunk: u32) -> bool {
        chunk < self.tma_chunks
    }

    /// Whether the intra-chunk consumer must pass an extra barrier before this chunk. The barrier
    /// publishes the span's first decays, or `cp.async` loads that could not start an iteration
    /// earlier.
    #[cfg_attr(gpu, inline(always))]
    pub fn needs_extra_barrier(&self, chunk: u32, pipeline: Pipeline) -> bool {
        // Without `opaque`, LLVM would peel the first iteration and so copy the whole loop's body.
        (opaque(chunk) == 0) | (!self.uses_tma(chunk) & (pipeline.prefetch_distance() == 0))
    }

    /// Waits for all but this thread's latest `pending` `cp.async` groups, so that MMAs can read
    /// `chunk`.
    #[cfg_attr(gpu, inline(always))]
    pub fn wait_for_copies(&self, chunk: u32, pending: u32) {
        match pending {
            0 => async_copy::wait::<0>(),
            1 => async_copy::wait::<1>(),
            2 => async_copy::wait::<2>(),
            _ => async_copy::wait::<3>(),
        }
        if !self.uses_tma(chunk) {
            proxy_fence();
        }
    }
}

/// Finds the sequence that a segment belongs to, and the segment's position in it. The warp takes a
/// prefix sum over the segment counts of 32 sequences at a time.
///
/// # Safety
/// The whole warp calls this, and the batch's tables are valid.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn find_segment(
    params: &impl Scan,
    batch: Batch,
    segment: u32,
) -> Option<(u32, u32)> {
    let ScanOperands { tiling, sequences, .. } = params.operands();
    let (mut first, mut segments_before) = (0, 0);
    // SAFETY: the whole warp reaches each shuffle, and every index is clamped to the number of
    // sequences.
    unsafe {
        while first < sequences.count {
            no_unroll();
            let index = (first + lane_id()).min(sequences.count);
            let end = batch.offset((index + 1).min(sequences.count));
            let own = tiling.segments.count(end - batch.offset(index));
            let inclusive = inclusive_sum(own);
            let position = segment.wrapping_sub(segments_before + inclusive - own);
            let finder = warp_reduce_max(if position < own { lane_id() + 1 } else { 0 });
            if finder > 0 {
                return Some((first + finder - 1, warp_shuffle_idx(position, finder - 1)));
            }
            segments_before += warp_shuffle_idx(inclusive, WARP_SIZE - 1);
            first += WARP_SIZE;
        }
    }
    None
}

/// Finds the first checkpoint that lies after `done` tokens, or at `done` with its entry in `entries`.
/// Returns its length and its entry. The length is `u32::MAX` if there is none.
///
/// # Safety
/// The whole warp calls this. The tables are valid, and `entries` ends at or before `checkpoints`.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn next_checkpoint(
    params: &impl Scan,
    sequence: &Sequence,
    entries: Range<u32>,
    done: u32,
) -> (u32, u32) {
    let ScanOperands { sequences, states, .. } = params.operands();
    let (mut nearest, mut entry) = ((u32::MAX, u32::MAX), lane_afresh(done));
    // SAFETY: only entries below `checkpoints` are read, and the whole warp reaches the reductions
    // after the loop.
    unsafe {
        while entry < entries.end {
            no_unroll();
            let (length, slot) = sequences.checkpoint(sequence, entry);
            let ahead = length > done || length == done && entry >= entries.start;
            if ahead && length < nearest.0 && !states.checkpoint.slot(slot).is_null() {
                nearest = (length, entry);
            }
            entry += WARP_SIZE;
        }
        let length = !warp_reduce_max(!nearest.0);
        (length, !warp_reduce_max(if nearest.0 == length { !nearest.1 } else { 0 }))
    }
}

/// The sum of `own` over this lane and all earlier ones.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn inclusive_sum(own: u32) -> u32 {
    let mut inclusive = own;
    for bit in 0..WARP_SIZE.ilog2() {
        // SAFETY: the whole warp calls this function, as the shuffle needs.
        let earlier = unsafe { warp_shuffle_idx(inclusive, lane_id().wrapping_sub(1 << bit)) };
        inclusive += if lane_id() >= 1 << bit { earlier } else { 0 };
    }
    inclusive
}

/// Sets one head tile's outputs to zero, for some tokens of padding.
///
/// # Safety
/// Each `thread` of `threads` calls this. The outputs have those tokens and that head tile, and no other CTA writes them.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn zero_outputs(
    params: &impl Scan,
    head_tile: u32,
    tokens: Range<u32>,
    [thread, threads]: [u32; 2],
) {
    let (head, part) = params.operands().tiling.tiles_per_head.split(head_tile);
    let (ScanOperands { outputs, channels, .. }, width) =
        (params.operands(), params.tile_channels());
    let channel = part * width + thread % width;
    let mut token = tokens.start + thread / width;
    while (token < tokens.end) & (channel < channels) {
        no_unroll();
        // SAFETY: the outputs have the token and the channel, and each thread has its own elements.
        unsafe { outputs.at(token, head, channel).store(0) };
        token += threads / width;
    }
}

impl WorkTile {
    #[cfg_attr(gpu, inline(always))]
    fn new(
        params: &impl Scan,
        sequence: Sequence,
        head_tile: u32,
        segment: Option<(u32, u32)>,
        [from, to]: [u32; 2],
    ) -> Self {
        let (head, part) = params.operands().tiling.tiles_per_head.split(head_tile);
        let group = params.operands().heads_per_group.split(head).0;
        let first_channel = part * params.tile_channels();
        Self { sequence, head_tile, head, group, first_channel, segment, from, to }
    }

    /// Finds this CTA's work tile. Returns `None` if the CTA has nothing to do: the grid is sized
    /// for the most segments possible, and a sequence may be split or be padding. If padding is
    /// to be zeros, this also stores them.
    ///
    /// # Safety
    /// The whole CTA calls this, and the operands are valid. The grid has a CTA for each head tile of
    /// each partial state. With `has_outputs`, a CTA for each head tile of each sequence follows those.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &impl Scan, batch: Batch, has_outputs: bool) -> Option<Self> {
        let ScanOperands { tiling, sequences, .. } = params.operands();
        let (item, head_tile) = tiling.head_tiles.split(block_idx_x());
        let whole = item.checked_sub(tiling.partial_states.slots);
        // SAFETY: the whole warp takes the same branch, and both the grid and `find_segment` give
        // only sequences that exist.
        let (sequence, position) = unsafe {
            let (index, position) = if let Some(index) = whole {
                (index, 0)
            } else {
                find_segment(params, batch, item)?
            };
            let sequence = batch.get(index);
            if whole.is_some() & (sequences.zeroes_padding != 0) {
                let tokens = batch.zeroed_tokens(index, sequence.is_none());
                zero_outputs(params, head_tile, tokens, [thread_idx_x(), block_dim_x()]);
            }
            (sequence?, position)
        };
        let count = tiling.segments.count(sequence.length);
        if whole.is_some() && count > 0 {
            return None;
        }
        let each = sequence.length / count.max(1);
        let edge = |position| {
            if position < count.max(1) { position * each / TILE * TILE } else { sequence.length }
        };
        // The first pass takes the segment before this one, and so has no tokens for a sequence's
        // first segment.
        let end = position + u32::from(has_outputs);
        let tokens = [edge(end.saturating_sub(1)), edge(end)];
        Some(Self::new(
            params,
            sequence,
            head_tile,
            whole.is_none().then_some((item, position)),
            tokens,
        ))
    }

    /// Checks the sequence's slots, and packs the work tile for the CTA's roles.
    ///
    /// # Safety
    /// The whole CTA calls this with the same work tile, which is from this batch.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn checked(self, params: &impl Scan, batch: Batch) -> PackedWorkTile {
        // Without checkpoints, comparing slots costs little beside a CTA's other work, so every CTA
        // does it.
        let compares = (self.head_tile == 0) | (params.operands().sequences.checkpoints == 0);
        // SAFETY: the whole CTA passes the same sequence, which is from this batch.
        let sequence =
            unsafe { batch.checked(self.sequence, params.operands().states.pools(), compares) };
        let (segment, position) = self.segment.unwrap_or((0, u32::MAX));
        let flags = u32::from(sequence.failed) | u32::from(sequence.saves_nothing) << 1;
        let words: [u32; WORDS] = [
            sequence.index,
            sequence.start,
            sequence.length,
            sequence.read_slot,
            sequence.write_slot,
            flags,
            self.head_tile,
            segment,
            position,
            self.from,
            self.to,
        ];
        let mut own = 0;
        for lane in 0..WORDS {
            own = if lane_id() == lane as u32 { words[lane] } else { own };
        }
        PackedWorkTile(own)
    }

    /// The slot that receives the state after a span, or null if that state is not stored.
    ///
    /// # Safety
    /// The span came from this work tile's [`PackedWorkTile::for_each_span`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn slot_after(&self, params: &impl Scan, span: &Span) -> Slot {
        let ScanOperands { tiling, sequences, states, .. } = params.operands();
        match (span.checkpoint, self.segment) {
            _ if span.is_silent => Slot::unscaled(DevPtr::NULL),
            (Some(entry), _) => {
                // SAFETY: the span's entry came from this sequence's table of checkpoints, so it
                // exists.
                states.checkpoint_slot(unsafe { sequences.checkpoint(&self.sequence, entry) }.1)
            }
            (_, Some((segment, _))) if tiling.has_outputs == 0 => {
                Slot::unscaled(tiling.partial_states.slot(segment))
            }
            _ if self.to == self.sequence.length => states.last_slot(self.sequence.write_slot),
            _ => Slot::unscaled(DevPtr::NULL),
        }
    }
}

impl PackedWorkTile {
    /// The same words in a register of their own.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn copied(self) -> Self {
        // SAFETY: the whole warp calls this function, as the shuffle needs.
        Self(unsafe { warp_shuffle_idx(self.0, opaque(lane_id())) })
    }

    /// Gathers the words from the lanes.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn unpack(self, params: &impl Scan) -> WorkTile {
        let mut words = [0; WORDS];
        for lane in 0..WORDS {
            // SAFETY: the whole warp calls this function, as the shuffle needs.
            words[lane] = unsafe { warp_shuffle_idx(self.0, lane as u32) };
        }
        let [
            index,
            start,
            length,
            read_slot,
            write_slot,
            flags,
            head_tile,
            segment,
            position,
            from,
            to,
        ] = words;
        let (failed, saves_nothing) = (flags & 1 != 0, flags & 2 != 0);
        let sequence =
            Sequence { index, start, length, read_slot, write_slot, failed, saves_nothing };
        WorkTile::new(
            params,
            sequence,
            head_tile,
            (position != u32::MAX).then_some((segment, position)),
            [from, to],
        )
    }

    /// Visits the spans between checkpoints, in order, with a CTA barrier between each two. A span
    /// may be empty.
    ///
    /// # Safety
    /// The whole CTA calls this with the same work tile, and the batch's tables are valid.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_each_span<P: Scan>(mut self, params: &P, mut visit: impl FnMut(Span)) {
        let ScanOperands { tiling, sequences, .. } = params.operands();
        let has_outputs = tiling.has_outputs != 0;
        let entries = if has_outputs | P::HAS_FIXED_CHUNKS { sequences.checkpoints } else { 0 };
        // SAFETY: the whole warp reaches this point, as the shuffles in `unpack` need.
        let from = unsafe { self.unpack(params) }.from;
        // A checkpoint on the boundary between two segments belongs to the earlier segment.
        let (mut done, mut first_entry) = (from, if from == 0 { 0 } else { u32::MAX });
        loop {
            no_unroll();
            // SAFETY: the whole warp reaches this point, as the shuffles in `unpack` need.
            let WorkTile { sequence, to, .. } = unsafe { self.unpack(params) };
            // SAFETY: the whole warp is here, and `entries` is at most `checkpoints`.
            let (length, entry) =
                unsafe { next_checkpoint(params, &sequence, first_entry..entries, done) };
            let chunk_end = done.next_multiple_of(TILE);
            let is_cut = P::HAS_FIXED_CHUNKS && (done < chunk_end) & (chunk_end < length.min(to));
            let (length, entry) = if is_cut { (chunk_end, 0) } else { (length, entry) };
            let is_last = length > to;
            let is_silent = P::HAS_FIXED_CHUNKS && is_cut | !is_last & !has_outputs;
            let checkpoint = (!is_last).then_some(entry);
            let tokens = length.min(to) - done;
            let tma_chunks = if has_sm90a() && tiling.use_tma != 0 { tokens / TILE } else { 0 };
            // Without `wgmma` the mainloop has no register for the entry, so a spare lane keeps it.
            let is_kept = !has_sm90a();
            if is_kept {
                self.0 = if lane_afresh(done) == WORDS as u32 { entry } else { self.0 };
            }
            visit(Span {
                start: sequence.start + done,
                length: tokens,
                checkpoint,
                is_silent,
                tma_chunks,
            });
            if is_last {
                return;
            }
            // SAFETY: every warp finds the same spans, so the whole CTA reaches this barrier.
            unsafe { sync_threads() };
            let entry =
                // SAFETY: the whole warp reaches this point, as the shuffle needs.
                if is_kept { unsafe { warp_shuffle_idx(self.0, WORDS as u32) } } else { entry };
            (done, first_entry) = (length, entry + 1);
        }
    }
}
