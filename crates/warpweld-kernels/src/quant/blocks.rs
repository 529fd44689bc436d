//! Computes the stored scale and the multiplier of a block of elements from its largest magnitude.
//!
//! If that magnitude is not finite, both are NaN.

use warpweld_simt::convert::software::{e8m0_up, from_e8m0};
use warpweld_simt::convert::{e4m3x2, from_e4m3x2};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{opaque, opaque_address, settle};
use warpweld_simt::math::{fma, max_magnitude_or_nan, min_or_nan, reciprocal_of_normal};
use warpweld_simt::warp::warp_shuffle_xor;

use super::factors::Factors;
use super::format::{Blocking, Code, Quantized, is_finite};
use crate::matrix::PackCoord;

/// The UE8M0 byte of 2^127. The bytes of any power of two and of its reciprocal add up to it.
const LARGEST_E8M0: u32 = 254;
const E8M0_NAN: u8 = 255;
/// A result of [`reciprocal_of_normal`] that is at least this large is right.
const LEAST_RECIPROCAL: f32 = 2.0 * f32::MIN_POSITIVE;

impl Quantized {
    /// The multiplier of the block that holds this thread's `N` packs, whose largest magnitude is
    /// `amax`. The block's first thread stores the scale.
    ///
    /// # Safety
    /// The whole warp calls this. The `k` threads that hold a block are neighbouring lanes, from a multiple
    /// of `k` on. The scales of the packs' row start at `scales`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn block_multiplier<const N: usize>(
        &self,
        at: PackCoord,
        mut amax: f32,
        factors: &Factors,
        scales: DevPtr<u8>,
    ) -> f32 {
        let shift = self.blocking.pack_shift();
        // Packs that are a constant number of quads apart share most of their scales' address.
        let quads = at.constant >> shift >> 2;
        let first = at.pack - (quads << 2 << shift);
        // LLVM would otherwise keep a term of a run's index in a register of its own.
        let first = if N == 2 { opaque(first) } else { first };
        let first = self.grid.column(scales, first >> shift);
        let to =
            if quads == 0 { first } else { self.grid.column(opaque_address(first), 4 * quads) };
        let leader = at.exists && (N == 1 << shift || at.pack & ((1 << shift) - 1) == 0);
        // SAFETY: the whole warp makes the same shuffles, and only the leader of a block that exists stores.
        unsafe {
            for step in 0..Blocking::GROUP.pack_shift() {
                if N.ilog2() + step < shift {
                    amax = max_magnitude_or_nan(amax, warp_shuffle_xor(amax, 1 << step));
                }
            }
            let (byte, multiplier) = match self.blocking {
                Blocking::NVFP4 => nvfp4_scale(amax, factors),
                Blocking::MX => self.mx_scale(amax),
                _ => return self.group_multiplier(amax, to, leader),
            };
            if leader {
                to.store(byte);
            }
            multiplier
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn mx_scale(&self, amax: f32) -> (u8, f32) {
        let largest_exponent = if self.code == Code::E2M1 { 2 } else { 8 };
        let exponent = (amax.to_bits() + self.exponent_carry) >> 23;
        let byte = exponent.saturating_sub(largest_exponent);
        // The byte of a finite block is at most 253, so its reciprocal is a normal number.
        let multiplier = f32::from_bits(LARGEST_E8M0.wrapping_sub(byte) << 23);
        if is_finite(amax) { (byte as u8, multiplier) } else { (E8M0_NAN, f32::NAN) }
    }

    /// The multiplier of an FP8 group or 128 x 128 block. The leader stores the scale at `to`.
    ///
    /// # Safety
    /// If this thread is the leader, `to` is a scale of the grid that no other thread touches.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn group_multiplier(&self, amax: f32, to: DevPtr<u8>, leader: bool) -> f32 {
        let scale = over_largest_e4m3(amax.max(self.eps));
        let mut scale = if is_finite(amax) { scale } else { f32::NAN };
        let mut bits = scale.to_bits();
        if self.restricts_scales != 0 {
            let byte = e8m0_up(scale);
            scale = from_e8m0(byte);
            bits = if self.grid.holds_bytes() { byte.into() } else { scale.to_bits() };
        }
        if leader {
            // SAFETY: this thread is the leader, so the scale is its own.
            unsafe { self.grid.store(to, bits) };
        }
        // `eps` is at least 1e-35, so the scale is a normal number.
        reciprocal_of_normal(scale)
    }
}

/// `x / 448`, rounded once, for a finite `x` of at least 1e-35. A seventh is never near a tie, so one
/// correction is enough. A division would take three times the instructions, and a branch.
#[cfg_attr(gpu, inline(always))]
fn over_largest_e4m3(x: f32) -> f32 {
    let (divisor, reciprocal) = (Code::E4M3.largest(), 1.0 / Code::E4M3.largest());
    let guess = x * reciprocal;
    fma(fma(guess, -divisor, x), reciprocal, guess)
}

/// NVFP4's global scale for values whose largest finite magnitude is `amax`.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn nvfp4_global_scale(amax: f32) -> f32 {
    let global = Code::E4M3.largest() * Code::E2M1.largest() / amax;
    if is_finite(global) { global } else { 1.0 }
}

#[cfg_attr(gpu, inline(always))]
fn nvfp4_scale(amax: f32, global: &Factors) -> (u8, f32) {
    // Testing against `largest_amax` finds a bad block and a bad global scale in one instruction.
    let exact = global.multiplier.min(f32::MAX) * (amax * (1.0 / Code::E2M1.largest()));
    let byte = e4m3x2(if amax <= global.largest_amax { exact } else { f32::NAN }, 0.0);
    let [scale, _] = from_e4m3x2(byte);
    let divisor = scale * global.reciprocal;
    let multiplier = reciprocal_of_normal(divisor);
    if multiplier >= LEAST_RECIPROCAL {
        return (byte as u8, multiplier);
    }
    core::hint::cold_path();
    // Settling keeps the division behind its branch, because blocks of zeros are common.
    (byte as u8, if scale == 0.0 { 0.0 } else { min_or_nan(1.0 / settle(divisor), f32::MAX) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quotient_is_that_of_a_division() {
        for least in [1e-35f32, 1.0, f32::MAX / 2.0] {
            for x in (least.to_bits()..=(2.0 * least).to_bits()).map(f32::from_bits) {
                assert_eq!(over_largest_e4m3(x), x / 448.0, "of {x}");
            }
        }
    }
}
