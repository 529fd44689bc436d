//! The router's small tensors, which have an entry for each token, or for each of a token's choices.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::convert::{from_bf16x2, from_f16x2};
use warpweld_simt::global::DevPtr;

use crate::choices;

choices! {
    /// The type of a table's entries.
    Entries {
        /// The table was not given.
        NONE = 0,
        /// `f32`, or `i32` for indices.
        WORDS = 1,
        /// `bf16`.
        BF16 = 2,
        /// `f16`.
        F16 = 3,
    }
}

/// A `[tokens, top_k]` tensor with any strides, which spans less than 4 GiB.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Table {
    /// The first entry.
    pub base: DevPtr<u8>,
    /// The distance from one token to the next.
    pub token_bytes: u32,
    /// The distance from one of a token's choices to the next.
    pub choice_bytes: u32,
}

/// An entry whose load may still be in flight. Each width has a field, because joining them would make the
/// thread wait.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Entry {
    word: u32,
    half: u16,
}

impl Table {
    /// Issues the load of an entry. If the table was not given, the entry is the word `default`.
    ///
    /// # Safety
    /// The previous kernel has finished. If the table was given, it has this entry, of this type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load(&self, entries: Entries, at: [u32; 2], default: u32) -> Entry {
        let offset = u64::from(at[0] * self.token_bytes + at[1] * self.choice_bytes);
        let mut entry = Entry::of_word(default);
        // SAFETY: the table is read only if it was given, and in the width of its type.
        unsafe {
            if entries == Entries::WORDS {
                entry.word = self.base.offset::<u32>(offset).load();
            }
            if entries.are_halves() {
                entry.half = self.base.offset::<u16>(offset).load();
            }
        }
        entry
    }
}

impl Entries {
    #[cfg_attr(gpu, inline(always))]
    fn are_halves(self) -> bool {
        self.0 >= Self::BF16.0
    }
}

impl Entry {
    #[cfg_attr(gpu, inline(always))]
    pub fn of_word(word: u32) -> Self {
        Self { word, half: 0 }
    }

    /// An entry of a table of indices. A negative index is larger than any valid one.
    #[cfg_attr(gpu, inline(always))]
    pub fn index(self) -> u32 {
        self.word
    }

    /// Widens an entry of a table of floats exactly.
    #[cfg_attr(gpu, inline(always))]
    pub fn widen(self, entries: Entries) -> f32 {
        let half = u32::from(self.half);
        let (brain, ieee) = (from_bf16x2(half)[0], from_f16x2(half)[0]);
        let half = if entries == Entries::BF16 { brain } else { ieee };
        if entries.are_halves() { half } else { f32::from_bits(self.word) }
    }
}
