//! Products of single fragments, at nearly the precision of `f32`. Each operand is split into two 16-bit
//! terms, and the product of the two small terms is dropped. In bf16 that keeps 16 bits, and the range of `f32`.

use core::marker::PhantomData;

use warpweld_simt::hint::settle;
use warpweld_simt::matrix;
use warpweld_simt::warp::{lane_id, warp_shuffle_idx};

use super::fragment::{Accumulator, FragA, Pair};
use super::shape::FRAGS;
use super::smem::SmemTile;
use crate::element::Half;

/// A fragment in `f32`. Each lane holds pairs 0 to 3.
#[derive(Clone, Copy)]
pub struct Block([[f32; 2]; 4]);

impl Block {
    /// The block whose elements are all +0.
    pub const ZERO: Self = Self([[0.0; 2]; 4]);

    /// The two values of a pair.
    #[cfg_attr(gpu, inline(always))]
    pub fn get(&self, pair: Pair) -> [f32; 2] {
        self.0[pair.0]
    }

    /// Replaces each value by `new(its pair, its index in the pair, the value)`.
    #[cfg_attr(gpu, inline(always))]
    pub fn map(mut self, new: impl Fn(Pair, usize, f32) -> f32) -> Self {
        for pair in 0..4 {
            for at in 0..2 {
                self.0[pair][at] = new(Pair(pair), at, self.0[pair][at]);
            }
        }
        self
    }

    /// The elements of the diagonal that lie in this lane's two rows.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn diagonal(&self) -> [f32; 2] {
        let (row, mut found) = (Pair(0).row(), [0.0; 2]);
        for row_half in 0..2 {
            // Without `settle`, LLVM would index the pair in local memory.
            let [even, odd] = self.0[3 * row_half].map(settle);
            let own = if row.is_multiple_of(2) { even } else { odd };
            // SAFETY: the whole warp calls this function, as the shuffle needs.
            let bits = unsafe { warp_shuffle_idx(own.to_bits(), lane_id() & !3 | (row / 2)) };
            found[row_half] = f32::from_bits(bits);
        }
        found
    }

    /// Adds the product of an [A fragment](SmemTile::load_a) and a [B fragment](SmemTile::load_b).
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_product<T: Half>(self, left: [u32; 4], [a, b, c, d]: [u32; 4]) -> Self {
        let [first, second]: [[f32; 4]; 2] = bytemuck::cast(self.0);
        // SAFETY: the whole warp calls this function, as `mma` needs.
        Self(bytemuck::cast(unsafe {
            [
                matrix::multiply(T::OPERAND, first, left, [a, b]),
                matrix::multiply(T::OPERAND, second, left, [c, d]),
            ]
        }))
    }

    /// Adds a warp tile times its own transpose.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_gram<T: Half>(mut self, rows: &FragA<T>) -> Self {
        for step in 0..FRAGS {
            let own @ [a, b, c, d] = rows.fragments[step];
            // SAFETY: the whole warp calls this function, as `mma` needs.
            self = unsafe { self.add_product::<T>(own, [a, c, b, d]) };
        }
        self
    }

    /// Zeroes all that lies above the diagonal, even what is not finite.
    #[cfg_attr(gpu, inline(always))]
    pub fn lower(self) -> Self {
        self.map(|pair, at, it| if pair.is_lower(at, 0) { it } else { 0.0 })
    }

    /// Rounds to a fragment of `T`.
    #[cfg_attr(gpu, inline(always))]
    pub fn round<T: Half>(&self) -> [u32; 4] {
        self.0.map(T::round_pair)
    }

    /// Splits each value into two terms of `T`.
    #[cfg_attr(gpu, inline(always))]
    pub fn split<T: Half>(&self) -> Split<T> {
        let mut split = Split::ZERO;
        for pair in 0..4 {
            [split.high[pair], split.low[pair]] = split_pair::<T>(self.0[pair]);
        }
        split
    }
}

/// Rounds a pair to `T`, and then what that rounding has left over.
#[cfg_attr(gpu, inline(always))]
pub fn split_pair<T: Half>(pair: [f32; 2]) -> [u32; 2] {
    let high = T::round_pair(pair);
    let rounded = T::widen_pair(high);
    [high, T::round_pair([pair[0] - rounded[0], pair[1] - rounded[1]])]
}

/// A fragment as the sum of two 16-bit terms.
#[derive(Clone, Copy)]
pub struct Split<T> {
    /// The large term.
    pub high: [u32; 4],
    low: [u32; 4],
    element: PhantomData<T>,
}

impl<T: Half> Split<T> {
    /// The fragment whose elements are all +0.
    pub const ZERO: Self = Self { high: [0; 4], low: [0; 4], element: PhantomData };

    /// Adds the two terms.
    #[cfg_attr(gpu, inline(always))]
    pub fn sum(&self) -> Block {
        Block::ZERO.map(|pair, at, _| {
            T::widen_pair(self.high[pair.0])[at] + T::widen_pair(self.low[pair.0])[at]
        })
    }
}

impl Accumulator {
    /// Splits each value into two terms of `T`. The large ones come first.
    #[cfg_attr(gpu, inline(always))]
    pub fn split<T: Half>(&self) -> [FragA<T>; 2] {
        let (mut high, mut low) = ([[0; 4]; FRAGS], [[0; 4]; FRAGS]);
        for index in 0..FRAGS {
            let split = self.block(index).split::<T>();
            (high[index], low[index]) = (split.high, split.low);
        }
        [FragA::new(high), FragA::new(low)]
    }

    /// The block that lies `index` fragments from the left.
    #[cfg_attr(gpu, inline(always))]
    pub fn block(&self, index: usize) -> Block {
        Block::ZERO.map(|pair, at, _| self.get(Pair(4 * index + pair.0))[at])
    }
}

/// Two tiles in a row, which hold the large and the small terms of a matrix.
///
/// # Safety
/// Each load and store needs the [access conditions](SmemTile#safety), and indices below 4.
#[derive(Clone, Copy)]
pub struct SplitTile<T>(pub SmemTile<T>);

impl<T: Half> SplitTile<T> {
    /// Stores the fragment that lies `down` fragments from the top and `across` fragments from the left.
    ///
    /// # Safety
    /// The [conditions](Self#safety) hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(self, down: u32, across: usize, values: Split<T>) {
        // SAFETY: the caller meets the access conditions for both tiles.
        unsafe {
            self.0.store_a(down, across, values.high);
            self.0.after(1).store_a(down, across, values.low);
        }
    }

    /// Returns `sums` plus `left` times the fragment that [`SmemTile::load_b`] names. Unless `SPLITS`, only the large
    /// terms count.
    ///
    /// # Safety
    /// The [conditions](Self#safety) hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_product<const TRANSPOSED: bool, const SPLITS: bool>(
        self,
        sums: Block,
        left: &Split<T>,
        step: usize,
        fragment: usize,
    ) -> Block {
        // SAFETY: the whole warp is here, and the caller meets the access conditions for both tiles.
        unsafe {
            let high = self.0.load_constant_b::<TRANSPOSED>(step, fragment);
            if !SPLITS {
                return sums.add_product::<T>(left.high, high);
            }
            let low = self.0.after(1).load_constant_b::<TRANSPOSED>(step, fragment);
            sums.add_product::<T>(left.high, high)
                .add_product::<T>(left.high, low)
                .add_product::<T>(left.low, high)
        }
    }
}
