//! How a batch's tokens divide into sequences, and which slots hold their states.
//!
//! No number on the device is trusted. A sequence with a bad entry *fails*: the entry is reported, and
//! the kernel makes the sequence's outputs and states NaN. Bad offsets fail the whole batch, because
//! they leave no way to tell whose tokens are whose.
//!
//! # Safety
//! The tables that were given are readable, and the sequence that a call names exists.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::{block_dim_x, block_idx_x, sync_threads_or, thread_idx_x};

use super::errors::{BadEntry, ErrorRecords};
use crate::tile::uniform;

/// No slot.
pub const NO_SLOT: u32 = u32::MAX;

/// Tables hold `i32`, and are null if they were not given.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sequences {
    /// Each sequence's first token, and the end of the last. Without them, all have `length`.
    pub offsets: DevPtr<u32>,
    /// The slot that each starts from. By default, its own index.
    pub read_slots: DevPtr<u32>,
    /// The slot that each ends in. By default, its own index.
    pub write_slots: DevPtr<u32>,
    /// Zero for those that start afresh.
    pub resumed: DevPtr<u8>,
    /// For each, the `checkpoints` numbers of tokens after which its state is saved.
    pub checkpoint_lengths: DevPtr<u32>,
    /// The slots that those states go to.
    pub checkpoint_slots: DevPtr<u32>,
    /// Where bad entries are reported.
    pub errors: ErrorRecords,
    /// How many there are.
    pub count: u32,
    /// Tokens in each, if there are no offsets.
    pub length: u32,
    /// Tokens in the batch, below 2^31.
    pub tokens: u32,
    /// Entries for each in the two tables of checkpoints.
    pub checkpoints: u32,
}

/// One sequence.
#[derive(Clone, Copy)]
pub(crate) struct Sequence {
    pub index: u32,
    pub start: u32,
    pub length: u32,
    pub read_slot: u32,
    pub write_slot: u32,
    /// Whether its results must be NaN.
    pub failed: bool,
    /// Whether it must save no checkpoints: it is padding, or another sequence uses one of its slots.
    pub saves_nothing: bool,
}

/// Whether any thread of the block passes `true`.
///
/// # Safety
/// The whole block calls this.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn any_in_cta(found: bool) -> bool {
    // SAFETY: the caller's duty.
    unsafe { uniform(sync_threads_or(found).into()) != 0 }
}

/// Whether `count` running totals never decrease, and stay within `0..=limit`. If not, the grid's first
/// block calls `report` with the index and the value of bad entries.
///
/// # Safety
/// The whole block calls this, and the entries are readable.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn are_ordered(
    totals: DevPtr<u32>,
    count: u32,
    limit: u32,
    report: impl Fn(u32, u32),
) -> bool {
    let (mut index, mut is_bad) = (thread_idx_x(), false);
    // SAFETY: the caller's duty.
    unsafe {
        while index < count {
            no_unroll();
            let [before, own] = [index.saturating_sub(1), index].map(|at| totals.at(at).load());
            // As unsigned, negative entries are beyond `limit`. Their successors are not to blame.
            if (own > limit) | (own < before) & (before <= limit) {
                is_bad = true;
                if block_idx_x() == 0 {
                    report(index, own);
                }
            }
            index += block_dim_x();
        }
        !any_in_cta(is_bad)
    }
}

/// The last index below `count` that `holds`, if that goes from true to false; else 0.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn last_where(count: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while high - low > 1 {
        no_unroll();
        let middle = low + (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle }
    }
    low
}

/// Sequences whose offsets have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub tables: &'a Sequences,
    /// Whether the offsets are bad. The first sequence then gets every token, so that its failure
    /// reaches every output.
    failed: bool,
}

impl Sequences {
    /// Checks the offsets. The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn batch(&self) -> Batch<'_> {
        // SAFETY: see the module.
        let failed = unsafe {
            let report = |index: u32, offset| {
                self.errors.report(BadEntry::Offset, index.saturating_sub(1), offset)
            };
            !self.offsets.is_null()
                && !are_ordered(self.offsets, self.count + 1, self.tokens, report)
        };
        Batch { tables: self, failed }
    }

    /// The length and the slot of one of a sequence's checkpoints, as the tables have them.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn entry(&self, sequence: u32, entry: u32) -> (u32, u32) {
        let index = sequence * self.checkpoints + entry;
        // SAFETY: see the module.
        unsafe {
            (self.checkpoint_lengths.at(index).load(), self.checkpoint_slots.at(index).load())
        }
    }

    /// After how many tokens to save a checkpoint, and where. Negative numbers come out huge. One that
    /// lies past the end is moved there, so that its slot gets the failed sequence's NaN.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn checkpoint(&self, sequence: &Sequence, entry: u32) -> (u32, u32) {
        // SAFETY: see the module.
        let (length, slot) = unsafe { self.entry(sequence.index, entry) };
        let length = (length as i32).min(sequence.length as i32) as u32;
        (length, if sequence.saves_nothing { NO_SLOT } else { slot })
    }
}

impl Batch<'_> {
    /// The first token of sequence `index`, which may be one past the last.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn offset(&self, index: u32) -> u32 {
        let Sequences { offsets, length, tokens, .. } = *self.tables;
        if offsets.is_null() {
            index * length
        } else if self.failed {
            index.min(1) * tokens
        } else {
            // SAFETY: see the module.
            unsafe { offsets.at(index).load() }
        }
    }

    /// A sequence whose slots are still to be [checked](Self::checked). `None` for padding, whose
    /// slots are both negative.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn get(&self, index: u32) -> Option<Sequence> {
        let tables = self.tables;
        // SAFETY: see the module.
        unsafe {
            let slot =
                |table: DevPtr<u32>| if table.is_null() { index } else { table.at(index).load() };
            let (read, write_slot) = (slot(tables.read_slots), slot(tables.write_slots));
            let resumed = tables.resumed.is_null() || tables.resumed.at(index).load() != 0;
            let start = self.offset(index);
            let length = self.offset(index + 1) - start;
            let is_padding = ((read & write_slot) as i32) < 0;
            // In a failed batch, the first sequence has every token even if it is padding.
            (!is_padding | self.failed).then_some(Sequence {
                index,
                start,
                length,
                read_slot: if resumed { read } else { NO_SLOT },
                write_slot,
                failed: self.failed,
                saves_nothing: is_padding,
            })
        }
    }
}
