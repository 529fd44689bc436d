//! Checks a sequence's slots and checkpoints against the pools, and against the other sequences'.
//!
//! # Safety
//! As in [`sequences`](super::sequences), and the whole block makes each call with the same sequence.

use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::{block_dim_x, thread_idx_x};

use super::errors::BadEntry;
use super::sequences::{Batch, NO_SLOT, Sequence, any_in_cta};
use super::states::Pools;

/// A state that a sequence stores.
struct StateWrite {
    /// After how many tokens.
    length: u32,
    slot: u32,
    /// Of the slot, or 0 if nothing is stored. Addresses tell whether two pools are the same.
    address: u64,
}

impl Batch<'_> {
    /// The sequence, failed if one of its entries is bad.
    ///
    /// Comparing its slots with all others takes time in proportion to the batch, so a kernel whose
    /// blocks are brief `compares` in one block of each sequence alone.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn checked(&self, mut sequence: Sequence, pools: Pools, compares: bool) -> Sequence {
        let tables = self.tables;
        let has_tables = !tables.read_slots.is_null() | !tables.write_slots.is_null();
        let can_collide = has_tables & (tables.count > 1) | (tables.checkpoints > 0);
        // SAFETY: see the module. The conditions of the barriers are the same in all threads.
        unsafe {
            let bad_read = pools.initial.is_out_of_range(sequence.read_slot);
            let is_bad = bad_read | pools.last.is_out_of_range(sequence.write_slot);
            sequence.failed |= is_bad;
            // Every thread reports the same, because a branch for one would count as divergent.
            if is_bad {
                let slot = if bad_read { sequence.read_slot } else { sequence.write_slot };
                let is_second = !bad_read & self.has_write_slots();
                let kind = if is_second { BadEntry::WriteSlot } else { BadEntry::Slot };
                tables.errors.report(kind, sequence.index, slot);
            }
            if tables.checkpoints > 0 {
                sequence.failed |= any_in_cta(self.has_bad_checkpoint(&sequence, pools));
            }
            let is_shared =
                compares & can_collide && any_in_cta(self.shares_a_slot(&sequence, pools));
            // The other sequence finds the same, so neither touches the slot.
            let failed = sequence.failed | is_shared;
            Sequence {
                failed,
                saves_nothing: sequence.saves_nothing | is_shared,
                read_slot: if failed { NO_SLOT } else { sequence.read_slot },
                write_slot: if is_shared { NO_SLOT } else { sequence.write_slot },
                ..sequence
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn has_write_slots(&self) -> bool {
        self.tables.write_slots.address() != self.tables.read_slots.address()
    }

    /// Looks at this thread's share of the sequence's checkpoints.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn has_bad_checkpoint(&self, sequence: &Sequence, pools: Pools) -> bool {
        let (tables, mut entry, mut found) = (self.tables, thread_idx_x(), false);
        while entry < tables.checkpoints {
            no_unroll();
            // SAFETY: see the module. The entry exists.
            unsafe {
                let (length, slot) = tables.entry(sequence.index, entry);
                let (is_used, is_late) = ((length | slot) as i32 >= 0, length > sequence.length);
                if is_used & (is_late | pools.checkpoint.is_out_of_range(slot)) {
                    found = true;
                    let (kind, value) = match is_late {
                        true => (BadEntry::CheckpointLength, length),
                        false => (BadEntry::CheckpointSlot, slot),
                    };
                    tables.errors.report(kind, sequence.index, value);
                }
            }
            entry += block_dim_x();
        }
        found
    }

    /// One of a sequence's checkpoints, or for the entry after those its last state.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(&self, sequence: &Sequence, entry: u32, pools: Pools) -> StateWrite {
        if entry == self.tables.checkpoints {
            let (length, slot) = (sequence.length, sequence.write_slot);
            return StateWrite { length, slot, address: pools.last.slot(slot).address() };
        }
        // SAFETY: see the module. The entry exists.
        let (length, slot) = unsafe { self.tables.checkpoint(sequence, entry) };
        let slot = if length <= sequence.length { slot } else { NO_SLOT };
        StateWrite { length, slot, address: pools.checkpoint.slot(slot).address() }
    }

    /// Whether a slot of the sequence's is written by one sequence and used by another, or is given two
    /// different states. Each thread takes a share of all the batch's stores.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn shares_a_slot(&self, own: &Sequence, pools: Pools) -> bool {
        let (tables, each) = (self.tables, self.tables.checkpoints + 1);
        let source = |sequence: &Sequence| pools.initial.slot(sequence.read_slot).address();
        let (mut position, mut found) = (thread_idx_x(), None);
        // SAFETY: see the module. Only sequences and entries that exist are looked at.
        unsafe {
            while position < tables.count * each {
                no_unroll();
                let index = position.checked_div(each).unwrap_or(0);
                let entry = position - index * each;
                position += block_dim_x();
                let Some(other) = self.get(index) else { continue };
                let (theirs, is_own) = (self.store(&other, entry, pools), index == own.index);
                let read = if (entry == 0) & !is_own { source(&other) } else { 0 };
                if !is_own & (theirs.address != 0) & (theirs.address == source(own)) {
                    found = Some((BadEntry::SharedSlot, own.read_slot));
                }
                for entry in 0..if theirs.address | read != 0 { each } else { 0 } {
                    no_unroll();
                    let ours = self.store(own, entry, pools);
                    let differs = !is_own | (ours.length != theirs.length);
                    let collides =
                        (ours.address == read) | (ours.address == theirs.address) & differs;
                    if collides & (ours.address != 0) {
                        let kind = match entry < tables.checkpoints {
                            true => BadEntry::SharedCheckpointSlot,
                            false if self.has_write_slots() => BadEntry::SharedWriteSlot,
                            false => BadEntry::SharedSlot,
                        };
                        found = Some((kind, ours.slot));
                    }
                }
            }
            if let Some((kind, slot)) = found {
                tables.errors.report(kind, own.index, slot);
            }
        }
        found.is_some()
    }
}
