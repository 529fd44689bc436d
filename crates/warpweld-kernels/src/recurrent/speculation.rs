//! Speculative decoding, in which a call starts from the last token that was accepted after the
//! call before it.
//!
//! A recurrence keeps one state for each token, in the slots of one row of a table. Those states
//! take the place of the checkpoints, so they are checked and stored in the same way.

use core::ops::Range;

use super::errors::BadEntry;
use super::sequences::{Batch, NO_SLOT, Sequence};

impl Batch<'_> {
    /// If the call has accepted counts, each sequence starts from the column of its last accepted
    /// token, and saves the state after token `t` in the slot of column `t`. It has no last state.
    #[cfg_attr(gpu, inline(always))]
    pub fn speculating(mut self) -> Self {
        self.speculates = !self.tables.accepted.is_null();
        self
    }

    /// The position of the sequence's last accepted token, which is 0 if the call has no counts. A
    /// count that is negative or above `limit` fails the sequence, and gives 0 too.
    ///
    /// # Safety
    /// The tables are valid, and `sequence` is from this batch.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn last_accepted(&self, sequence: &mut Sequence, limit: u32) -> u32 {
        let tables = self.tables;
        if tables.accepted.is_null() {
            return 0;
        }
        // SAFETY: the counts were given, so they have the sequence, and the records are allocated.
        unsafe {
            let count = tables.accepted.at(sequence.index).load();
            if count > limit {
                sequence.failed = true;
                tables.errors.report(BadEntry::Accepted, sequence.index, count);
                return 0;
            }
            count.saturating_sub(1)
        }
    }

    /// The slot that sequence `index` starts from. A bad count names none.
    ///
    /// # Safety
    /// The tables are valid, the batch speculates, and `index` is below `count`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn accepted_slot(&self, index: u32) -> u32 {
        let tables = self.tables;
        // SAFETY: the counts have the sequence, and only a column that the table has is read.
        unsafe {
            match tables.accepted.at(index).load() {
                count if count > tables.read_columns => NO_SLOT,
                count => tables.slot(tables.read_slots, index, count.saturating_sub(1)),
            }
        }
    }

    /// Fails a sequence whose accepted count or length is more than its tables have columns.
    ///
    /// # Safety
    /// The tables are valid, and `sequence` is from this batch.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn check_columns(&self, sequence: &mut Sequence) {
        let tables = self.tables;
        // SAFETY: the tables are valid, and the batch has the sequence.
        unsafe {
            self.last_accepted(sequence, tables.read_columns);
            if !sequence.failed & (sequence.length > tables.write_columns) {
                sequence.failed = true;
                tables.errors.report(BadEntry::Drafts, sequence.index, sequence.length);
            }
        }
    }

    /// The number of checkpoint entries for each sequence.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn entries(&self) -> u32 {
        if self.speculates { self.tables.write_columns } else { self.tables.checkpoints }
    }

    /// The entries that may save the state after `done` tokens.
    #[cfg_attr(gpu, inline(always))]
    pub fn entries_after(&self, done: u32) -> Range<u32> {
        match self.speculates {
            true => done.saturating_sub(1)..done.min(self.entries()),
            false => 0..self.entries(),
        }
    }

    /// The length and the slot of one of a sequence's entries. The columns past a sequence's
    /// tokens are skipped, whatever they hold.
    ///
    /// # Safety
    /// The tables are valid, `sequence` is from this batch, and `entry` is below [`Self::entries`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn entry(&self, sequence: &Sequence, entry: u32) -> (u32, u32) {
        let tables = self.tables;
        // SAFETY: the tables are valid, and the batch has this sequence and this entry.
        unsafe {
            if !self.speculates {
                return tables.entry(sequence.index, entry);
            }
            let slot = tables.slot(tables.write_slots, sequence.index, entry);
            (if entry < sequence.length { entry + 1 } else { u32::MAX }, slot)
        }
    }

    /// [`Sequences::checkpoint`](super::sequences::Sequences::checkpoint), for a batch that may
    /// speculate.
    ///
    /// # Safety
    /// The conditions of [`Self::entry`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn checkpoint(&self, sequence: &Sequence, entry: u32) -> (u32, u32) {
        // SAFETY: the caller meets the same conditions.
        sequence.saves(unsafe { self.entry(sequence, entry) })
    }
}
