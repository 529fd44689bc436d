//! Products of a strip and a tile: by `wgmma` on `sm_90a`, and else by `ldmatrix` and `mma`.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::matrix;
use warpweld_simt::warpgroup::{self, InFlight};

use super::{Halves, STRIPS, Sums, Tile};
use crate::element::Half;

impl Sums {
    /// Adds the product of a [square](Tile::square) and the [terms](Tile::terms) of the first `SQUARES`
    /// squares' columns.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_step<T: Half, const SQUARES: usize>(
        &mut self,
        left: [u32; 4],
        right: impl Fn(usize) -> [u32; 4],
    ) {
        let packs = self.0.as_chunks_mut::<4>().0;
        for square in 0..SQUARES {
            let [a, b, c, d] = right(square);
            // SAFETY: the caller's duty.
            unsafe {
                packs[2 * square] = matrix::multiply(T::OPERAND, packs[2 * square], left, [a, b]);
                packs[2 * square + 1] =
                    matrix::multiply(T::OPERAND, packs[2 * square + 1], left, [c, d]);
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
            for step in 0..STRIPS {
                let terms = |square| right.terms::<TRANSPOSED>(step as u32, square);
                self.immediate.add_step::<T, STRIPS>(left.squares[step], terms);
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
