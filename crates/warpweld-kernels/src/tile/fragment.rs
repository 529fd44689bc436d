//! A lane's share of a strip of 16 x 64: sixteen pairs of neighbours in a row.

use core::marker::PhantomData;

use warpweld_simt::hint::settle;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::lane_id;

use super::shape::FRAGS;
use crate::element::Half;

const PAIRS: usize = 16;

/// One of a lane's pairs. The first four make up the strip's first square of 16 x 16.
#[derive(Clone, Copy)]
pub struct Pair(pub usize);

impl Pair {
    /// Every pair.
    #[cfg_attr(gpu, inline(always))]
    pub fn all() -> impl Iterator<Item = Self> {
        (0..PAIRS).map(Self)
    }

    /// Which of the lane's two rows it lies in.
    #[cfg_attr(gpu, inline(always))]
    pub fn row_half(self) -> usize {
        self.0 % 2
    }

    /// Its row in the strip.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(self) -> u32 {
        lane_id() / 4 + 8 * self.row_half() as u32
    }

    /// The first of the eight columns that it shares with the other lanes' pairs.
    #[cfg_attr(gpu, inline(always))]
    pub fn pack_column(self) -> u32 {
        8 * (self.0 / 2) as u32
    }

    /// The column of its first element.
    #[cfg_attr(gpu, inline(always))]
    pub fn column(self) -> u32 {
        self.pack_column() + 2 * (lane_id() % 4)
    }

    /// Whether one of its elements lies on or below the diagonal which starts at `column`.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_lower(self, at: usize, column: u32) -> bool {
        // All that depends on the lane is on one side, so one register serves every element.
        let reach = (Pair(0).row() + column) as i32 - Pair(0).column() as i32;
        (self.pack_column() + at as u32) as i32 - 8 * self.row_half() as i32 <= reach
    }

    /// The bits of those of its halves that lie on or below the diagonal which starts at `column`.
    #[cfg_attr(gpu, inline(always))]
    pub fn lower_mask(self, column: u32) -> u32 {
        let keeps = |at| u32::from(self.is_lower(at, column));
        keeps(0) * 0xFFFF + keeps(1) * 0xFFFF_0000
    }
}

/// A lane's share of a vector with a number for each column.
#[derive(Clone, Copy)]
pub struct PerColumn<const PACKS: usize>([[f32; 2]; PACKS]);

impl<const PACKS: usize> PerColumn<PACKS> {
    /// # Safety
    /// There are `8 * PACKS` numbers there, aligned to 8 bytes, and nobody is writing them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(vector: SharedPtr) -> Self {
        let mut values = [[0.0; 2]; PACKS];
        for pack in 0..PACKS {
            // SAFETY: the caller's duty.
            values[pack] = unsafe { vector.offset(4 * Pair(2 * pack).column()).load_f32x2() };
        }
        Self(values)
    }

    /// The numbers for a pair's columns.
    #[cfg_attr(gpu, inline(always))]
    pub fn of(&self, pair: Pair) -> [f32; 2] {
        self.0[pair.0 / 2]
    }
}

/// A strip in `f32`.
#[derive(Clone, Copy)]
pub struct Accumulator(pub(super) [f32; 2 * PAIRS]);

impl Accumulator {
    /// All +0.
    pub const ZERO: Self = Self([0.0; 2 * PAIRS]);

    /// A pair's values.
    #[cfg_attr(gpu, inline(always))]
    pub fn get(&self, pair: Pair) -> [f32; 2] {
        [self.0[2 * pair.0], self.0[2 * pair.0 + 1]]
    }

    /// Replaces each value by `new(its pair, its place in the pair, the value)`.
    #[cfg_attr(gpu, inline(always))]
    pub fn map(mut self, mut new: impl FnMut(Pair, usize, f32) -> f32) -> Self {
        for index in 0..2 * PAIRS {
            self.0[index] = new(Pair(index / 2), index % 2, self.0[index]);
        }
        self
    }

    /// The same values, which the compiler must have worked out by this point.
    #[cfg_attr(gpu, inline(always))]
    pub fn settled(self) -> Self {
        self.map(|_, _, value| settle(value))
    }

    /// Rounds to nearest, ties to even.
    #[cfg_attr(gpu, inline(always))]
    pub fn round<T: Half>(&self) -> FragA<T> {
        let mut fragments = [[0; 4]; FRAGS];
        for pair in Pair::all() {
            fragments[pair.0 / 4][pair.0 % 4] = T::round_pair(self.get(pair));
        }
        FragA::new(fragments)
    }
}

/// A strip in 16 bits, which can be the left operand of a product.
#[derive(Clone, Copy)]
pub struct FragA<T> {
    pub(super) fragments: [[u32; 4]; FRAGS],
    element: PhantomData<T>,
}

impl<T: Half> FragA<T> {
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn new(fragments: [[u32; 4]; FRAGS]) -> Self {
        Self { fragments, element: PhantomData }
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn bits(&self, pair: Pair) -> u32 {
        self.fragments[pair.0 / 4][pair.0 % 4]
    }

    /// A pair's values.
    #[cfg_attr(gpu, inline(always))]
    pub fn get(&self, pair: Pair) -> [f32; 2] {
        T::widen_pair(self.bits(pair))
    }

    /// Clears whatever lies above the diagonal which starts at `column`, be it infinite or NaN.
    #[cfg_attr(gpu, inline(always))]
    pub fn lower(mut self, column: u32) -> Self {
        for pair in Pair::all() {
            self.fragments[pair.0 / 4][pair.0 % 4] &= pair.lower_mask(column);
        }
        self
    }

    /// Widens exactly.
    #[cfg_attr(gpu, inline(always))]
    pub fn widen(&self) -> Accumulator {
        Accumulator::ZERO.map(|pair, at, _| self.get(pair)[at])
    }
}
