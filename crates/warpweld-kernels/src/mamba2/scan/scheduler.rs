//! Which tokens a block takes, and where it stops to save the state.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::thread::{block_idx_x, sync_threads};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_reduce_max, warp_shuffle_idx};

use super::params::ScanParams;
use super::smem::SmemLayout;
use crate::recurrent::sequences::{Batch, Sequence};
use crate::tile::TILE;

/// Shorter segments would not repay their first pass.
pub const MIN_SEGMENT_TOKENS: u32 = 1024;

/// How many segments a sequence is split into, or 0 if it stays whole.
#[cfg_attr(gpu, inline(always))]
pub fn segment_count(length: u32, max_segments: u32) -> u32 {
    let count = max_segments.min(length / MIN_SEGMENT_TOKENS);
    if count > 1 { count } else { 0 }
}

/// A block's job.
pub(super) struct WorkTile {
    pub sequence: Sequence,
    pub head_tile: u32,
    pub head: u32,
    pub group: u32,
    pub first_channel: u32,
    /// Its place among all segments, and in its own sequence, if that is split.
    pub segment: Option<(u32, u32)>,
    /// Its tokens, counted from the sequence's first.
    from: u32,
    to: u32,
}

/// A [`WorkTile`] in a single register, with one of its words in each lane. Most of them are needed only
/// between spans, and the loop over chunks has no registers to spare. The assembler also knows a
/// shuffle's result to be the same in all lanes, so the loops that it bounds do not count as divergent.
#[derive(Clone, Copy)]
pub(super) struct PackedWorkTile(u32);

const WORDS: usize = 11;

/// Tokens that are taken without a stop.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// The first, counted in the batch.
    pub start: u32,
    pub length: u32,
    /// The entry of the checkpoint that they end at, or else they end the block's work.
    checkpoint: Option<u32>,
    /// How many chunks come by bulk copies. Those take all 64 tokens, and past the end there may be NaN.
    tma_chunks: u32,
}

impl Span {
    #[cfg_attr(gpu, inline(always))]
    pub fn chunks(&self) -> u32 {
        self.length.div_ceil(TILE)
    }

    /// It is false of chunks that the span does not have.
    #[cfg_attr(gpu, inline(always))]
    pub fn uses_tma(&self, chunk: u32) -> bool {
        chunk < self.tma_chunks
    }

    /// Whether an extra barrier comes before the mixer's turn: for the first decays, or for ordinary
    /// copies that could not start a turn earlier.
    #[cfg_attr(gpu, inline(always))]
    pub fn needs_extra_barrier(&self, chunk: u32, smem: &SmemLayout) -> bool {
        // LLVM would otherwise copy a whole loop's body for its first turn.
        (opaque(chunk) == 0) | (!self.uses_tma(chunk) & (smem.pipeline.prefetch_distance() == 0))
    }
}

/// The sequence that a segment belongs to, and its place there.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
unsafe fn find_segment(params: &ScanParams, batch: Batch, segment: u32) -> Option<(u32, u32)> {
    let sequences = &params.layer.sequences;
    let (mut first, mut segments_before) = (0, 0);
    // SAFETY: the caller's duty, and only sequences that exist are looked at.
    unsafe {
        while first < sequences.count {
            no_unroll();
            let index = (first + lane_id()).min(sequences.count);
            let end = batch.offset((index + 1).min(sequences.count));
            let own = segment_count(end - batch.offset(index), params.max_segments);
            let mut inclusive = own;
            for bit in 0..WARP_SIZE.ilog2() {
                let earlier = warp_shuffle_idx(inclusive, lane_id().wrapping_sub(1 << bit));
                inclusive += if lane_id() >= 1 << bit { earlier } else { 0 };
            }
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

impl WorkTile {
    #[cfg_attr(gpu, inline(always))]
    fn new(
        params: &ScanParams,
        sequence: Sequence,
        head_tile: u32,
        segment: Option<(u32, u32)>,
        [from, to]: [u32; 2],
    ) -> Self {
        let (head, part) = params.tiles_per_head.split(head_tile);
        let group = params.layer.heads_per_group.split(head).0;
        Self { sequence, head_tile, head, group, first_channel: part * TILE, segment, from, to }
    }

    /// `None` if there is nothing to do: the grid has room for more segments than there may be.
    ///
    /// # Safety
    /// The whole warp calls this, in a grid as [`super::scan`] needs sequence.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &ScanParams, batch: Batch, has_outputs: bool) -> Option<Self> {
        let (item, head_tile) = params.head_tiles.split(block_idx_x());
        let whole = item.checked_sub(params.partial_states.slots);
        // SAFETY: the caller's duty.
        let (sequence, position) = unsafe {
            let (index, position) = if let Some(index) = whole {
                (index, 0)
            } else {
                find_segment(params, batch, item)?
            };
            (batch.get(index)?, position)
        };
        let count = segment_count(sequence.length, params.max_segments);
        if whole.is_some() && count > 0 {
            return None;
        }
        let each = sequence.length / count.max(1);
        let edge = |position| {
            if position < count.max(1) { position * each / TILE * TILE } else { sequence.length }
        };
        // The first pass takes the segment before, and so nothing for the first.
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

    /// Checks the sequence's slots, and packs the work for the three parts.
    ///
    /// # Safety
    /// The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn checked(self, params: &ScanParams, batch: Batch) -> PackedWorkTile {
        // Without checkpoints, comparing slots is little beside a block's other work.
        let compares = (self.head_tile == 0) | (params.layer.sequences.checkpoints == 0);
        // SAFETY: the caller's duty.
        let sequence =
            unsafe { batch.checked(self.sequence, params.layer.states.pools(), compares) };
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

    /// The slot for the state after a span, or null.
    ///
    /// # Safety
    /// The span is one of this work's.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn slot_after(&self, params: &ScanParams, span: &Span) -> DevPtr<u8> {
        let (sequences, states) = (&params.layer.sequences, &params.layer.states);
        match (span.checkpoint, self.segment) {
            (Some(entry), _) => {
                // SAFETY: the caller's duty.
                states.checkpoint.slot(unsafe { sequences.checkpoint(&self.sequence, entry) }.1)
            }
            (_, Some((segment, _))) if params.has_outputs == 0 => {
                params.partial_states.slot(segment)
            }
            _ if self.to == self.sequence.length => states.last.slot(self.sequence.write_slot),
            _ => DevPtr::NULL,
        }
    }
}

impl PackedWorkTile {
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn unpack(self, params: &ScanParams) -> WorkTile {
        let mut words = [0; WORDS];
        for lane in 0..WORDS {
            // SAFETY: the caller's duty.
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

    /// Visits the spans between checkpoints, in order. Some may be empty. A barrier lies between two.
    ///
    /// # Safety
    /// The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_each_span(self, params: &ScanParams, mut visit: impl FnMut(Span)) {
        let (sequences, states) = (&params.layer.sequences, &params.layer.states);
        let entries = if params.has_outputs != 0 { sequences.checkpoints } else { 0 };
        // SAFETY: the caller's duty.
        let from = unsafe { self.unpack(params) }.from;
        // A checkpoint on the edge of two segments belongs to the earlier.
        let (mut done, mut first_entry) = (from, if from == 0 { 0 } else { u32::MAX });
        loop {
            no_unroll();
            // SAFETY: the caller's duty.
            let WorkTile { sequence, to, .. } = unsafe { self.unpack(params) };
            // SAFETY: the caller's duty, and the entries exist.
            let (length, entry) = unsafe {
                let (mut nearest, mut entry) = ((u32::MAX, u32::MAX), lane_id());
                while entry < entries {
                    no_unroll();
                    let (length, slot) = sequences.checkpoint(&sequence, entry);
                    let ahead = length > done || length == done && entry >= first_entry;
                    if ahead && length < nearest.0 && !states.checkpoint.slot(slot).is_null() {
                        nearest = (length, entry);
                    }
                    entry += WARP_SIZE;
                }
                let length = !warp_reduce_max(!nearest.0);
                (length, !warp_reduce_max(if nearest.0 == length { !nearest.1 } else { 0 }))
            };
            let is_last = length > to;
            let checkpoint = (!is_last).then_some(entry);
            let tokens = length.min(to) - done;
            let tma_chunks = if has_sm90a() && params.use_tma != 0 { tokens / TILE } else { 0 };
            visit(Span { start: sequence.start + done, length: tokens, checkpoint, tma_chunks });
            if is_last {
                return;
            }
            // SAFETY: the caller's duty.
            unsafe { sync_threads() };
            (done, first_entry) = (length, entry + 1);
        }
    }
}
