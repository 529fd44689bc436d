//! Products of a strip and a tile: by `wgmma` on `sm_90a`, and else by `ldmatrix` and `mma`.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::math::fma;
use warpweld_simt::matrix;
use warpweld_simt::warpgroup::{self, InFlight};

use super::fragment::{Accumulator, FragA};
use super::shape::FRAGS;
use super::smem::SmemTile;
use crate::element::Half;

/// A lane's share of a left operand of 16 x 16.
pub trait OperandA: Copy {
    /// `acc` plus its product with 16 x 8 elements of `T`.
    ///
    /// # Safety
    /// The whole warp calls this.
    unsafe fn multiply<T: Half>(self, acc: [f32; 4], right: [u32; 2]) -> [f32; 4];
}

/// Four pairs of `T`.
impl OperandA for [u32; 4] {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply<T: Half>(self, acc: [f32; 4], right: [u32; 2]) -> [f32; 4] {
        // SAFETY: the caller's duty.
        unsafe { matrix::multiply(T::OPERAND, acc, self, right) }
    }
}

/// Four pairs in TF32, which has the digits of f16 and the range of `f32`. The right operand widens to
/// it exactly, and a product takes twice the instructions.
#[derive(Clone, Copy)]
pub struct Tf32Fragment([[f32; 2]; 4]);

impl Tf32Fragment {
    /// Rounds to nearest. The tensor cores cut the lowest bits off, so this adds half a last place.
    #[cfg_attr(gpu, inline(always))]
    pub fn round(pairs: [[f32; 2]; 4]) -> Self {
        let power_of_two = |value: f32| f32::from_bits(value.to_bits() & 0xFF80_0000);
        Self(pairs.map(|pair| pair.map(|value| fma(power_of_two(value), 1.0 / 2048.0, value))))
    }
}

impl OperandA for Tf32Fragment {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply<T: Half>(self, mut acc: [f32; 4], right: [u32; 2]) -> [f32; 4] {
        // The instruction numbers its terms differently, but both operands agree on their order.
        for half in 0..2 {
            let (upper, lower) = (self.0[2 * half], self.0[2 * half + 1]);
            let left = [upper[0], lower[0], upper[1], lower[1]];
            // SAFETY: the caller's duty.
            acc = unsafe { matrix::multiply_tf32(acc, left, T::widen_pair(right[half])) };
        }
        acc
    }
}

impl Accumulator {
    /// Adds the product of a [square](Tile::square) and the [terms](Tile::terms) of the first `COUNT`
    /// squares' columns.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn mma_step<T: Half, const COUNT: usize>(
        &mut self,
        left: impl OperandA,
        right: impl Fn(usize) -> [u32; 4],
    ) {
        let packs = self.0.as_chunks_mut::<4>().0;
        for fragment in 0..COUNT {
            let [a, b, c, d] = right(fragment);
            // SAFETY: the caller's duty.
            unsafe {
                packs[2 * fragment] = left.multiply::<T>(packs[2 * fragment], [a, b]);
                packs[2 * fragment + 1] = left.multiply::<T>(packs[2 * fragment + 1], [c, d]);
            }
        }
    }
}

/// Sums that products are being added to. A target uses only one of the fields.
pub struct AsyncAccumulator {
    asynchronous: InFlight,
    immediate: Accumulator,
}

impl AsyncAccumulator {
    /// Starts from `acc`.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(acc: Accumulator) -> Self {
        Self { asynchronous: InFlight::new(acc.0), immediate: acc }
    }

    /// Starts to add `left * right`.
    ///
    /// # Safety
    /// As for [`InFlight::add_product`], on any target.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn mma<T: Half>(&mut self, left: &FragA<T>, right: SmemTile<T>) {
        // SAFETY: the caller's duty.
        unsafe { self.add_product::<T, false>(left, right) }
    }

    /// Starts to add `left` times the transpose of `right`.
    ///
    /// # Safety
    /// As for [`Self::add`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn mma_transposed<T: Half>(&mut self, left: &FragA<T>, right: SmemTile<T>) {
        // SAFETY: the caller's duty.
        unsafe { self.add_product::<T, true>(left, right) }
    }

    /// [`Self::mma_transposed`] for this warp's `warp_tile` of a tile.
    ///
    /// # Safety
    /// As for [`InFlight::add_product_of_tiles`], on any target.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn mma_from_smem<T: Half>(
        &mut self,
        left: SmemTile<T>,
        warp_tile: u32,
        right: SmemTile<T>,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90a() {
                self.asynchronous.add_product_of_tiles(T::OPERAND, left.address(), right.address())
            } else {
                self.mma_transposed(&left.load_rows(warp_tile), right)
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_product<T: Half, const TRANSPOSED: bool>(
        &mut self,
        left: &FragA<T>,
        right: SmemTile<T>,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90a() {
                let acc = &mut self.asynchronous;
                return acc.add_product::<TRANSPOSED>(T::OPERAND, left.fragments, right.address());
            }
            for step in 0..FRAGS {
                let terms = |fragment| right.load_b::<TRANSPOSED>(step as u32, fragment);
                self.immediate.mma_step::<T, FRAGS>(left.fragments[step], terms);
            }
        }
    }

    /// The sums.
    ///
    /// # Safety
    /// [`wait_for_mma`] has covered all that was added.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finished(self) -> Accumulator {
        // SAFETY: the caller's duty.
        if has_sm90a() {
            Accumulator(unsafe { self.asynchronous.landed() })
        } else {
            self.immediate
        }
    }
}

/// Waits for all but the latest `PENDING` products.
///
/// # Safety
/// The whole warpgroup calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn wait_for_mma<const PENDING: u32>() {
    if has_sm90a() {
        // SAFETY: the caller's duty.
        unsafe { warpgroup::wait::<PENDING>() }
    }
}
