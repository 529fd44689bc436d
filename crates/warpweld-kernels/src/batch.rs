//! Matrices stacked into one, of which only the first rows of each may count.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::thread;

use crate::element::{Element, PACK};

/// Divides numbers below 2^31 by a multiplication.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Divisor {
    value: u32,
    factor: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is from 1 to 2^31.
    pub fn new(value: u32) -> Self {
        let shift = 31 + value.next_power_of_two().ilog2();
        Self { value, factor: (1u64 << shift).div_ceil(value.into()) as u32, shift }
    }

    /// What it divides by.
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
    /// For each entry, how many rows count, as an `i32`. Null if all do.
    pub counts: DevPtr<u32>,
    /// With `counts`, host memory for one that is out of range. The low word receives one more than the
    /// entry's index, and the high word the count.
    pub bad_count: DevPtr<u64>,
    /// Rows in an entry.
    pub rows: Divisor,
    /// Unused.
    pub padding: u32,
}

/// How many rows of an entry count.
#[derive(Clone, Copy)]
pub struct Count {
    /// At most the entry's.
    pub rows: u32,
    /// Whether the device holds a number that is out of range. All rows count then, and their values
    /// are those of [`Batch::reject`].
    pub is_bad: bool,
}

impl Batch {
    /// # Safety
    /// The entry exists, and the kernel before has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn count(&self, entry: u32) -> Count {
        let all = self.rows.value;
        // SAFETY: the caller's duty.
        let count =
            unsafe { if self.counts.is_null() { all } else { self.counts.at(entry).load() } };
        // Read without its sign, a negative count is beyond any entry.
        Count { rows: count.min(all), is_bad: count > all }
    }

    /// Tells the host that an entry's count is bad, and gives the NaNs that stand for its values.
    ///
    /// With the report in it, the caller's test stays a branch. Alone, the NaNs would become a predicated
    /// move for every word, which each thread of a good call would issue.
    ///
    /// # Safety
    /// [`Self::count`] has found it bad.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn reject<T: Element>(&self, entry: u32) -> T::Pack {
        core::hint::cold_path();
        if thread::thread_idx_x() == 0 {
            // SAFETY: there are counts, and so there is a record. One store keeps its two numbers together.
            unsafe {
                let count = self.counts.at(entry).load();
                self.bad_count.store_relaxed_sys(u64::from(count) << 32 | u64::from(entry + 1));
            }
        }
        T::round([f32::NAN; PACK])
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
