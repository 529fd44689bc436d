//! Batches: matrices, or *entries*, that are stacked into one. Each may have a row count on the device.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::thread;

use crate::element::{Element, PACK};

/// A divisor that divides numbers below 2^31 with one multiplication.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Divisor {
    value: u32,
    factor: u32,
    shift: u32,
}

impl Divisor {
    /// Makes every quotient 0, as an infinite divisor would. It is all zeros.
    pub const NONE: Self = Self { value: 0, factor: 0, shift: 0 };

    /// Prepares the division by `value`, which is from 1 to 2^31.
    pub fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value, factor: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }

    /// The number that it divides by.
    #[cfg_attr(gpu, inline(always))]
    pub fn value(self) -> u32 {
        self.value
    }

    /// The quotient and the remainder.
    #[cfg_attr(gpu, inline(always))]
    pub fn split(self, number: u32) -> (u32, u32) {
        let quotient = ((u64::from(number) * u64::from(self.factor)) >> self.shift) as u32;
        (quotient, number - quotient * self.value)
    }
}

/// The entries of a batch, which follow each other with no gap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Batch {
    /// The number of valid rows in each entry, as an `i32`, or null if all rows are valid.
    pub counts: DevPtr<u32>,
    /// Host memory that reports a count which is out of range. The low word receives one more than the
    /// entry's index, and the high word receives the count. It is needed only with `counts`.
    pub bad_count: DevPtr<u64>,
    /// The number of rows in an entry.
    pub rows: Divisor,
    /// Unused. It keeps the struct free of padding bytes.
    pub padding: u32,
}

/// The row count of an entry.
#[derive(Clone, Copy)]
pub struct Count {
    /// The number of valid rows, which is at most the number that the entry has.
    pub rows: u32,
    /// Whether the count on the device is out of range. All rows are then written, with the NaNs of
    /// [`Batch::reject`].
    pub is_bad: bool,
}

impl Batch {
    /// Loads the row count of an entry.
    ///
    /// # Safety
    /// The entry exists, and the previous kernel has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn count(&self, entry: u32) -> Count {
        let all = self.rows.value;
        // SAFETY: `counts` is null, or has a word for this entry.
        let count =
            unsafe { if self.counts.is_null() { all } else { self.counts.at(entry).load() } };
        // As an unsigned number, a negative count is larger than any entry.
        Count { rows: count.min(all), is_bad: count > all }
    }

    /// Tells the host that an entry's count is bad, and gives the NaNs that stand for its values.
    ///
    /// The report also keeps the caller's test a branch. Without it, the NaNs would become a predicated
    /// move for every word, which every thread of a good call would issue.
    ///
    /// # Safety
    /// [`Self::count`] has found this entry's count to be bad.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn reject<T: Element>(&self, entry: u32) -> T::Pack {
        // SAFETY: the count is bad.
        unsafe { self.report(entry, thread::thread_idx_x() == 0) };
        T::round([f32::NAN; PACK])
    }

    /// Tells the host that an entry's count is bad, if this thread is a `leader`.
    ///
    /// # Safety
    /// [`Self::count`] has found this entry's count to be bad.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn report(&self, entry: u32, leader: bool) {
        core::hint::cold_path();
        if leader {
            // SAFETY: there are counts, so `bad_count` is live. One store keeps its two numbers together.
            unsafe {
                let count = self.counts.at(entry).load();
                self.bad_count.store_relaxed_sys(u64::from(count) << 32 | u64::from(entry + 1));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_is_exact_beside_every_edge() {
        const END: u32 = 1 << 31;
        let beside_powers = (1..31).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
        for value in (1..2000).chain(beside_powers).chain([END - 1, END]) {
            let last = (END - 1) / value * value;
            for number in [0, value - 1, value % END, last.saturating_sub(1), last, END - 1] {
                assert_eq!(Divisor::new(value).split(number), (number / value, number % value));
            }
        }
    }
}
