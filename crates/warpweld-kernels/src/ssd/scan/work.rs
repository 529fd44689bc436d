//! Which tokens a block takes, and where it stops to save the state.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::thread::{block_idx_x, sync_threads};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_reduce_max, warp_shuffle_idx};

use super::{Room, ScanParams};
use crate::ssd::sequences::Sequence;
use crate::tile::TILE;

/// Shorter segments would not repay their first pass.
pub const SHORTEST_SEGMENT: u32 = 1024;

/// How many segments a sequence is split into, or 0 if it stays whole.
#[cfg_attr(gpu, inline(always))]
pub fn segments(length: u32, ways: u32) -> u32 {
    let count = ways.min(length / SHORTEST_SEGMENT);
    if count > 1 { count } else { 0 }
}

/// A block's job.
pub(super) struct Work {
    pub sequence: Sequence,
    pub unit: u32,
    pub head: u32,
    pub group: u32,
    pub first_channel: u32,
    /// Its place among all segments, and in its own sequence, if that is split.
    pub segment: Option<(u32, u32)>,
    /// Its tokens, counted from the sequence's first.
    from: u32,
    to: u32,
    outputs: bool,
}

/// Tokens that are taken without a stop.
#[derive(Clone, Copy)]
pub(super) struct Span {
    /// The first, counted in the batch.
    pub start: u32,
    pub length: u32,
    /// The entry of the checkpoint that they end at, or else they end the block's work.
    checkpoint: Option<u32>,
    /// How many chunks come by bulk copies. Those take all 64 tokens, and past the end there may be NaN.
    bulk_chunks: u32,
}

impl Span {
    #[cfg_attr(gpu, inline(always))]
    pub fn chunks(&self) -> u32 {
        self.length.div_ceil(TILE)
    }

    /// It is false of chunks that the span does not have.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_bulk(&self, chunk: u32) -> bool {
        chunk < self.bulk_chunks
    }

    /// Whether an extra barrier comes before the mixer's turn: for the first decays, or for ordinary
    /// copies that could not start a turn earlier.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_awaited(&self, chunk: u32, room: &Room) -> bool {
        // LLVM would otherwise copy a whole loop's body for its first turn.
        (opaque(chunk) == 0) | (!self.is_bulk(chunk) & (room.lead() == 0))
    }
}

/// The sequence that a segment belongs to, and its place there.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
unsafe fn owner(params: &ScanParams, segment: u32) -> Option<(u32, u32)> {
    let sequences = &params.layer.sequences;
    let (mut first, mut passed) = (0, 0);
    // SAFETY: the caller's duty, and only sequences that exist are looked at.
    unsafe {
        while first < sequences.count {
            no_unroll();
            let index = (first + lane_id()).min(sequences.count);
            let end = sequences.offset((index + 1).min(sequences.count));
            let own = segments(end.saturating_sub(sequences.offset(index)), params.ways);
            let mut through = own;
            for bit in 0..WARP_SIZE.ilog2() {
                let earlier = warp_shuffle_idx(through, lane_id().wrapping_sub(1 << bit));
                through += if lane_id() >= 1 << bit { earlier } else { 0 };
            }
            let place = segment.wrapping_sub(passed + through - own);
            let finder = warp_reduce_max(if place < own { lane_id() + 1 } else { 0 });
            if finder > 0 {
                return Some((first + finder - 1, warp_shuffle_idx(place, finder - 1)));
            }
            passed += warp_shuffle_idx(through, WARP_SIZE - 1);
            first += WARP_SIZE;
        }
    }
    None
}

impl Work {
    /// `None` if there is nothing to do: the grid has room for more segments than there may be.
    ///
    /// # Safety
    /// The whole warp calls this, in a grid as [`super::scan`] needs it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &ScanParams, outputs: bool) -> Option<Self> {
        let (item, unit) = params.units.split(block_idx_x());
        let whole = item.checked_sub(params.partial_states.slots as u32);
        // SAFETY: the caller's duty.
        let (sequence, place) = unsafe {
            let (index, place) =
                if let Some(index) = whole { (index, 0) } else { owner(params, item)? };
            (params.layer.sequences.get(index)?, place)
        };
        let count = segments(sequence.length, params.ways);
        if whole.is_some() && count > 0 {
            return None;
        }
        let each = sequence.length / count.max(1);
        let edge =
            |place| if place < count.max(1) { place * each / TILE * TILE } else { sequence.length };
        // The first pass takes the segment before, and so nothing for the first.
        let end = place + u32::from(outputs);
        let (head, part) = params.units_in_head.split(unit);
        Some(Self {
            sequence,
            unit,
            head,
            group: params.layer.heads_in_group.split(head).0,
            first_channel: part * TILE,
            segment: whole.is_none().then_some((item, place)),
            from: edge(end.saturating_sub(1)),
            to: edge(end),
            outputs,
        })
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
                states.saved.slot(unsafe { sequences.checkpoint(self.sequence.index, entry) }.1)
            }
            (_, Some((segment, _))) if !self.outputs => {
                params.partial_states.slot(afresh(segment, span.length))
            }
            _ if self.to == self.sequence.length => {
                states.last.slot(afresh(self.sequence.write_slot, span.length))
            }
            _ => DevPtr::NULL,
        }
    }

    /// Visits the spans between checkpoints, in order. Some may be empty. A barrier lies between two.
    ///
    /// # Safety
    /// The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_spans(&self, params: &ScanParams, mut visit: impl FnMut(Span)) {
        let (sequences, states) = (&params.layer.sequences, &params.layer.states);
        let entries = if self.outputs { sequences.checkpoints } else { 0 };
        // A checkpoint on the edge of two segments belongs to the earlier.
        let (mut done, mut first_entry) = (self.from, if self.from == 0 { 0 } else { u32::MAX });
        loop {
            no_unroll();
            // SAFETY: the caller's duty, and the entries exist.
            let (length, entry) = unsafe {
                let (mut nearest, mut entry) = ((u32::MAX, u32::MAX), lane_id());
                while entry < entries {
                    no_unroll();
                    let (length, slot) = sequences.checkpoint(self.sequence.index, entry);
                    let ahead = length > done || length == done && entry >= first_entry;
                    if ahead && length < nearest.0 && !states.saved.slot(slot).is_null() {
                        nearest = (length, entry);
                    }
                    entry += WARP_SIZE;
                }
                let length = !warp_reduce_max(!nearest.0);
                (length, !warp_reduce_max(if nearest.0 == length { !nearest.1 } else { 0 }))
            };
            let is_last = length > self.to;
            let checkpoint = (!is_last).then_some(entry);
            let tokens = length.min(self.to) - done;
            let bulk_chunks = if has_sm90a() && params.bulk != 0 { tokens / TILE } else { 0 };
            visit(Span {
                start: self.sequence.start + done,
                length: tokens,
                checkpoint,
                bulk_chunks,
            });
            if is_last {
                return;
            }
            // SAFETY: the caller's duty.
            unsafe { sync_threads() };
            (done, first_entry) = (length, entry + 1);
        }
    }
}
