//! Products of a strip and a tile: by `wgmma` on `sm_90a`, and else by `ldmatrix` and `mma`.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::math::fma;
use warpweld_simt::matrix;
use warpweld_simt::warpgroup::{self, InFlight};

use super::fragment::{Halves, Sums};
use super::shape::FRAGS;
use super::smem::Tile;
use crate::element::Half;

/// A lane's share of a left operand of 16 x 16.
pub trait Square: Copy {
    /// `sums` plus its product with 16 x 8 elements of `T`.
    ///
    /// # Safety
    /// The whole warp calls this.
    unsafe fn multiply<T: Half>(self, sums: [f32; 4], right: [u32; 2]) -> [f32; 4];
}

/// Four pairs of `T`.
impl Square for [u32; 4] {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply<T: Half>(self, sums: [f32; 4], right: [u32; 2]) -> [f32; 4] {
        // SAFETY: the caller's duty.
        unsafe { matrix::multiply(T::OPERAND, sums, self, right) }
    }
}

/// Four pairs in TF32, which has the digits of f16 and the range of `f32`. The right operand widens to
/// it exactly, and a product takes twice the instructions.
#[derive(Clone, Copy)]
pub struct Tf32Square([[f32; 2]; 4]);

impl Tf32Square {
    /// Rounds to nearest. The tensor cores cut the lowest bits off, so this adds half a last place.
    #[cfg_attr(gpu, inline(always))]
    pub fn round(pairs: [[f32; 2]; 4]) -> Self {
        let power_of_two = |value: f32| f32::from_bits(value.to_bits() & 0xFF80_0000);
        Self(pairs.map(|pair| pair.map(|value| fma(power_of_two(value), 1.0 / 2048.0, value))))
    }
}

impl Square for Tf32Square {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply<T: Half>(self, mut sums: [f32; 4], right: [u32; 2]) -> [f32; 4] {
        // The instruction numbers its terms differently, but both operands agree on their order.
        for half in 0..2 {
            let (upper, lower) = (self.0[2 * half], self.0[2 * half + 1]);
            let left = [upper[0], lower[0], upper[1], lower[1]];
            // SAFETY: the caller's duty.
            sums = unsafe { matrix::multiply_tf32(sums, left, T::widen_pair(right[half])) };
        }
        sums
    }
}

impl Sums {
    /// Adds the product of a [square](Tile::square) and the [terms](Tile::terms) of the first `SQUARES`
    /// squares' columns.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_step<T: Half, const SQUARES: usize>(
        &mut self,
        left: impl Square,
        right: impl Fn(usize) -> [u32; 4],
    ) {
        let packs = self.0.as_chunks_mut::<4>().0;
        for square in 0..SQUARES {
            let [a, b, c, d] = right(square);
            // SAFETY: the caller's duty.
            unsafe {
                packs[2 * square] = left.multiply::<T>(packs[2 * square], [a, b]);
                packs[2 * square + 1] = left.multiply::<T>(packs[2 * square + 1], [c, d]);
            }
        }
    }
}

/// Sums that products are being added to. A target uses only one of the fields.
pub struct Pending {
    asynchronous: InFlight,
    immediate: Sums,
}

impl Pending {
    /// Starts from `sums`.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(sums: Sums) -> Self {
        Self { asynchronous: InFlight::new(sums.0), immediate: sums }
    }

    /// Starts to add `left * right`.
    ///
    /// # Safety
    /// As for [`InFlight::add_product`], on any target.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add<T: Half>(&mut self, left: &Halves<T>, right: Tile<T>) {
        // SAFETY: the caller's duty.
        unsafe { self.add_product::<T, false>(left, right) }
    }

    /// Starts to add `left` times the transpose of `right`.
    ///
    /// # Safety
    /// As for [`Self::add`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_transposed<T: Half>(&mut self, left: &Halves<T>, right: Tile<T>) {
        // SAFETY: the caller's duty.
        unsafe { self.add_product::<T, true>(left, right) }
    }

    /// [`Self::add_transposed`] for this warp's `strip` of a tile.
    ///
    /// # Safety
    /// As for [`InFlight::add_product_of_tiles`], on any target.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_of_tiles<T: Half>(&mut self, left: Tile<T>, strip: u32, right: Tile<T>) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90a() {
                self.asynchronous.add_product_of_tiles(T::OPERAND, left.address(), right.address())
            } else {
                self.add_transposed(&left.rows(strip), right)
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_product<T: Half, const TRANSPOSED: bool>(
        &mut self,
        left: &Halves<T>,
        right: Tile<T>,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90a() {
                let sums = &mut self.asynchronous;
                return sums.add_product::<TRANSPOSED>(T::OPERAND, left.squares, right.address());
            }
            for step in 0..FRAGS {
                let terms = |square| right.terms::<TRANSPOSED>(step as u32, square);
                self.immediate.add_step::<T, FRAGS>(left.squares[step], terms);
            }
        }
    }

    /// The sums.
    ///
    /// # Safety
    /// [`finish_products`] has covered all that was added.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finished(self) -> Sums {
        // SAFETY: the caller's duty.
        if has_sm90a() { Sums(unsafe { self.asynchronous.landed() }) } else { self.immediate }
    }
}

/// Waits for all but the latest `PENDING` products.
///
/// # Safety
/// The whole warpgroup calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finish_products<const PENDING: u32>() {
    if has_sm90a() {
        // SAFETY: the caller's duty.
        unsafe { warpgroup::wait::<PENDING>() }
    }
}
