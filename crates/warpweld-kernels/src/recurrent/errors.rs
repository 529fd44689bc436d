//! Tells the host about a table entry that a kernel cannot follow.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

/// What can be wrong with an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadEntry {
    /// An offset is negative, beyond the batch, or less than the one before it.
    Offset,
    /// The same for a running total of the chunk scan's packed batch.
    End,
    /// A length of the chunk scan's padded batch is negative, or more than its rows.
    Length,
    /// A slot of the table that sequences start from is beyond its pool.
    Slot,
    /// A slot of the separate table that they end in is beyond its pool.
    WriteSlot,
    /// A checkpoint's slot is beyond its pool.
    CheckpointSlot,
    /// A checkpoint lies past the end of its sequence.
    CheckpointLength,
    /// A [`Slot`](Self::Slot) is written by one sequence and used by another.
    SharedSlot,
    /// The same for a [`WriteSlot`](Self::WriteSlot).
    SharedWriteSlot,
    /// The same for a checkpoint's slot, or it is given two states of one sequence.
    SharedCheckpointSlot,
}

impl BadEntry {
    /// Every kind, in the order of their records.
    pub const ALL: [Self; 10] = [
        Self::Offset,
        Self::End,
        Self::Length,
        Self::Slot,
        Self::WriteSlot,
        Self::CheckpointSlot,
        Self::CheckpointLength,
        Self::SharedSlot,
        Self::SharedWriteSlot,
        Self::SharedCheckpointSlot,
    ];
}

/// Host memory with a record for each kind of [`BadEntry`]. A record's low word is one more than the
/// sequence's index, or 0 if there was no error, and its high word is the entry.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ErrorRecords(pub DevPtr<u64>);

impl ErrorRecords {
    /// A record is a single store, so threads that report at once cannot mix their numbers.
    ///
    /// # Safety
    /// The records are still allocated.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn report(self, kind: BadEntry, sequence: u32, value: u32) {
        let record = u64::from(value) << 32 | u64::from(sequence + 1);
        // SAFETY: the caller's duty, and every kind has a record.
        unsafe { self.0.at(kind as u32).store_relaxed_sys(record) }
    }
}
