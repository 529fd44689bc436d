//! Which tokens a block takes, and where it stops to save the state.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::thread::{block_idx_x, sync_threads};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_reduce_max, warp_shuffle_idx};

use super::params::ScanParams;
use super::smem::Room;
use crate::recurrent::sequences::{Batch, Sequence};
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
}

/// A [`Work`] in a single register, with one of its words in each lane. Most of them are needed only
/// between spans, and the loop over chunks has no registers to spare. The assembler also knows a
/// shuffle's result to be the same in all lanes, so the loops that it bounds do not count as divergent.
#[derive(Clone, Copy)]
pub(super) struct PackedWork(u32);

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
        (opaque(chunk) == 0) | (!self.is_bulk(chunk) & (room.pipeline.lead() == 0))
    }
}

/// The sequence that a segment belongs to, and its place there.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
unsafe fn owner(params: &ScanParams, batch: Batch, segment: u32) -> Option<(u32, u32)> {
    let sequences = &params.layer.sequences;
    let (mut first, mut passed) = (0, 0);
    // SAFETY: the caller's duty, and only sequences that exist are looked at.
    unsafe {
        while first < sequences.count {
            no_unroll();
            let index = (first + lane_id()).min(sequences.count);
            let end = batch.offset((index + 1).min(sequences.count));
            let own = segments(end - batch.offset(index), params.ways);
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
    #[cfg_attr(gpu, inline(always))]
    fn new(
        params: &ScanParams,
        sequence: Sequence,
        unit: u32,
        segment: Option<(u32, u32)>,
        [from, to]: [u32; 2],
    ) -> Self {
        let (head, part) = params.units_in_head.split(unit);
        let group = params.layer.heads_in_group.split(head).0;
        Self { sequence, unit, head, group, first_channel: part * TILE, segment, from, to }
    }

    /// `None` if there is nothing to do: the grid has room for more segments than there may be.
    ///
    /// # Safety
    /// The whole warp calls this, in a grid as [`super::scan`] needs it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &ScanParams, batch: Batch, outputs: bool) -> Option<Self> {
        let (item, unit) = params.units.split(block_idx_x());
        let whole = item.checked_sub(params.partial_states.slots);
        // SAFETY: the caller's duty.
        let (sequence, place) = unsafe {
            let (index, place) =
                if let Some(index) = whole { (index, 0) } else { owner(params, batch, item)? };
            (batch.get(index)?, place)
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
        let tokens = [edge(end.saturating_sub(1)), edge(end)];
        Some(Self::new(params, sequence, unit, whole.is_none().then_some((item, place)), tokens))
    }

    /// Checks the sequence's slots, and packs the work for the three parts.
    ///
    /// # Safety
    /// The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn checked(self, params: &ScanParams, batch: Batch) -> PackedWork {
        // Without checkpoints, comparing slots is little beside a block's other work.
        let compares = (self.unit == 0) | (params.layer.sequences.checkpoints == 0);
        // SAFETY: the caller's duty.
        let it = unsafe { batch.checked(self.sequence, params.layer.states.pools(), compares) };
        let (segment, place) = self.segment.unwrap_or((0, u32::MAX));
        let flags = u32::from(it.failed) | u32::from(it.saves_nothing) << 1;
        let words: [u32; WORDS] = [
            it.index,
            it.start,
            it.length,
            it.read_slot,
            it.write_slot,
            flags,
            self.unit,
            segment,
            place,
            self.from,
            self.to,
        ];
        let mut own = 0;
        for lane in 0..WORDS {
            own = if lane_id() == lane as u32 { words[lane] } else { own };
        }
        PackedWork(own)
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
                states.saved.slot(unsafe { sequences.checkpoint(&self.sequence, entry) }.1)
            }
            (_, Some((segment, _))) if params.outputs == 0 => params.partial_states.slot(segment),
            _ if self.to == self.sequence.length => states.last.slot(self.sequence.write_slot),
            _ => DevPtr::NULL,
        }
    }
}

impl PackedWork {
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn unpack(self, params: &ScanParams) -> Work {
        let mut words = [0; WORDS];
        for lane in 0..WORDS {
            // SAFETY: the caller's duty.
            words[lane] = unsafe { warp_shuffle_idx(self.0, lane as u32) };
        }
        let [index, start, length, read_slot, write_slot, flags, unit, segment, place, from, to] =
            words;
        let (failed, saves_nothing) = (flags & 1 != 0, flags & 2 != 0);
        let sequence =
            Sequence { index, start, length, read_slot, write_slot, failed, saves_nothing };
        Work::new(
            params,
            sequence,
            unit,
            (place != u32::MAX).then_some((segment, place)),
            [from, to],
        )
    }

    /// Visits the spans between checkpoints, in order. Some may be empty. A barrier lies between two.
    ///
    /// # Safety
    /// The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_spans(self, params: &ScanParams, mut visit: impl FnMut(Span)) {
        let (sequences, states) = (&params.layer.sequences, &params.layer.states);
        let entries = if params.outputs != 0 { sequences.checkpoints } else { 0 };
        // SAFETY: the caller's duty.
        let from = unsafe { self.unpack(params) }.from;
        // A checkpoint on the edge of two segments belongs to the earlier.
        let (mut done, mut first_entry) = (from, if from == 0 { 0 } else { u32::MAX });
        loop {
            no_unroll();
            // SAFETY: the caller's duty.
            let Work { sequence, to, .. } = unsafe { self.unpack(params) };
            // SAFETY: the caller's duty, and the entries exist.
            let (length, entry) = unsafe {
                let (mut nearest, mut entry) = ((u32::MAX, u32::MAX), lane_id());
                while entry < entries {
                    no_unroll();
                    let (length, slot) = sequences.checkpoint(&sequence, entry);
                    let ahead = length > done || length == done && entry >= first_entry;
                    if ahead && length < nearest.0 && !states.saved.slot(slot).is_null() {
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
            let bulk_chunks = if has_sm90a() && params.bulk != 0 { tokens / TILE } else { 0 };
            visit(Span { start: sequence.start + done, length: tokens, checkpoint, bulk_chunks });
            if is_last {
                return;
            }
            // SAFETY: the caller's duty.
            unsafe { sync_threads() };
            (done, first_entry) = (length, entry + 1);
        }
    }
}
