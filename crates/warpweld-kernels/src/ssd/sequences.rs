//! How a batch's tokens divide into sequences, and which slots hold their states.
//!
//! No number on the device is trusted: offsets are clamped, and a slot is checked where it is used.
//!
//! # Safety
//! The tables that were given are readable, and the sequence that a call names exists.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::no_unroll;

/// No slot.
pub const NOWHERE: u32 = u32::MAX;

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
pub(super) struct Sequence {
    pub index: u32,
    pub start: u32,
    pub length: u32,
    pub read_slot: u32,
    pub write_slot: u32,
}

/// The `i32` there, brought into `0..=most`.
///
/// # Safety
/// It is readable.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn load_clamped(from: DevPtr<u32>, most: u32) -> u32 {
    // SAFETY: the caller's duty.
    ((unsafe { from.load() } as i32).max(0) as u32).min(most)
}

/// The last index below `count` that `holds`, if that goes from true to false; else 0.
#[cfg_attr(gpu, inline(always))]
pub(super) fn last_where(count: u32, holds: impl Fn(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, count);
    while high - low > 1 {
        no_unroll();
        let middle = low + (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle }
    }
    low
}

impl Sequences {
    /// The first token of sequence `index`, which may be one past the last.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn offset(&self, index: u32) -> u32 {
        if self.offsets.is_null() {
            return index * self.length;
        }
        // SAFETY: see the module.
        unsafe { load_clamped(self.offsets.at(index), self.tokens) }
    }

    /// `None` for padding: a sequence whose slots are both negative.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn get(&self, index: u32) -> Option<Sequence> {
        // SAFETY: see the module.
        unsafe {
            let slot =
                |table: DevPtr<u32>| if table.is_null() { index } else { table.at(index).load() };
            let (read, write_slot) = (slot(self.read_slots), slot(self.write_slots));
            let resumed = self.resumed.is_null() || self.resumed.at(index).load() != 0;
            let start = self.offset(index);
            let length = self.offset(index + 1).saturating_sub(start);
            let read_slot = if resumed { read } else { NOWHERE };
            ((read & write_slot) as i32 >= 0).then_some(Sequence {
                index,
                start,
                length,
                read_slot,
                write_slot,
            })
        }
    }

    /// The length and the slot of one of a sequence's checkpoints. Negative numbers come out huge.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn checkpoint(&self, sequence: u32, entry: u32) -> (u32, u32) {
        let index = sequence * self.checkpoints + entry;
        // SAFETY: see the module.
        unsafe {
            (self.checkpoint_lengths.at(index).load(), self.checkpoint_slots.at(index).load())
        }
    }
}
