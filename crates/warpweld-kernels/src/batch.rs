//! Matrices stacked into one, of which only the first rows of each may count.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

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
    /// Rows in an entry.
    pub rows: Divisor,
    /// Unused.
    pub padding: u32,
}

impl Batch {
    /// How many rows of an entry count, whatever number the device holds.
    ///
    /// # Safety
    /// The entry exists, and the kernel before has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn valid_rows(&self, entry: u32) -> u32 {
        if self.counts.is_null() {
            return self.rows.value;
        }
        // SAFETY: the caller's duty.
        let count = unsafe { self.counts.at(entry).load() } as i32;
        (count.max(0) as u32).min(self.rows.value)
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
