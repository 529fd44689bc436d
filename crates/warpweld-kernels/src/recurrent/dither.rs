//! Stochastic rounding of the states that are stored in 16 or 8 bits.
//!
//! Rounding to nearest would undo every step that changes a value by less than half an ulp, so a
//! slowly decaying state would never decay. Here a value is rounded away from zero with a
//! probability equal to its fraction of an ulp, which leaves no bias.
//!
//! The random numbers are a hash of the warp's part of the state and of the step's inputs, so they
//! depend on neither the slot nor the batch. They are spread evenly over the warp's elements, as a
//! Weyl sequence. In every step, the share of elements that move is therefore close to the expected
//! share. So some element moves even under constant inputs, and that gives the next step another
//! hash.

use half::f16;
use warpweld_simt::convert::permute_bytes;
use warpweld_simt::hint::{opaque, settle};
use warpweld_simt::thread::thread_idx_x;
use warpweld_simt::warp::warp_reduce_sum;

use super::states::StateType;
use crate::element::Half;

/// 2^32 divided by the golden ratio. Any run of its multiples covers `0..2^32` evenly.
const GOLDEN: u32 = 0x9E37_79B9;

/// A running hash of what one lane has seen of the state and the inputs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Digest(u32);

impl Digest {
    /// Adds some words to the hash. A plain sum suffices: in a decay all magnitudes shrink, so
    /// their changes cannot cancel.
    #[cfg_attr(gpu, inline(always))]
    pub fn with<const N: usize>(self, words: [u32; N]) -> Self {
        let mut sum = self.0.wrapping_mul(GOLDEN);
        for index in 0..N {
            sum = sum.wrapping_add(words[index]);
        }
        Self(sum)
    }

    /// Combines the warp's hashes into the dither of the state's first element.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn dither(self) -> Dither {
        // SAFETY: the whole warp calls this function.
        unsafe { self.dither_in(thread_idx_x()) }
    }

    /// [`Self::dither`] for a kernel in which the batch decides which threads hold a part of the state.
    /// `thread` takes the place of the thread's index.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn dither_in(self, thread: u32) -> Dither {
        // Mixing before the sum keeps two lanes' changes from cancelling.
        let mut bits = self.0.wrapping_add(thread.wrapping_mul(GOLDEN));
        bits = (bits ^ bits >> 16).wrapping_mul(0x85EB_CA6B);
        bits = (bits ^ bits >> 13).wrapping_mul(0xC2B2_AE35);
        // SAFETY: the whole warp calls this function, as the reduction needs.
        Dither(unsafe { warp_reduce_sum(bits ^ bits >> 16) })
    }
}

/// One element's random fraction of an ulp, in units of 2^-32.
#[derive(Clone, Copy)]
pub(crate) struct Dither(pub(super) u32);

impl Dither {
    /// The dither of the element that lies `elements` further on.
    #[cfg_attr(gpu, inline(always))]
    pub fn after(self, elements: u32) -> Self {
        Self(self.0.wrapping_add(elements.wrapping_mul(GOLDEN)))
    }

    /// The dither in units of `2^-BITS`.
    #[cfg_attr(gpu, inline(always))]
    pub fn fraction<const BITS: u32>(self) -> u32 {
        self.0 >> (32 - BITS)
    }

    /// Adds the dither to the bits of `value`, whose lowest `DROPPED` bits the caller then cuts
    /// off. If those bits are zero, the upper bits do not change. A NaN is left alone, because the
    /// carry could reach its sign.
    #[cfg_attr(gpu, inline(always))]
    fn add_to<const DROPPED: u32>(self, value: f32) -> u32 {
        let bits = value.to_bits();
        // The sum is opaque, so that the choice becomes a predicate on one instruction that shifts
        // and adds.
        let sum = opaque(bits.wrapping_add(self.fraction::<DROPPED>()));
        if value.is_nan() { bits } else { sum }
    }

    /// [`Self::round_pair`] to bf16, for two values that are known not to be NaN.
    #[cfg_attr(gpu, inline(always))]
    pub fn round_numbers_to_bf16(self, pair: [f32; 2]) -> u32 {
        let [low, high] = pair.map(|value| settle(value).to_bits());
        let (low, high) =
            (low.wrapping_add(self.0 >> 16), high.wrapping_add(self.after(1).0 >> 16));
        // The compiler would take two instructions to join the upper halves.
        permute_bytes::<0x7632>(low, high)
    }

    /// Rounds this element and the next to either 16-bit type.
    #[cfg_attr(gpu, inline(always))]
    pub fn round_pair(self, element: StateType, pair: [f32; 2]) -> u32 {
        // Without `settle`, the compiler would start rounding a whole state before knowing that it
        // is stored.
        let [low, high] = pair.map(settle);
        if element == StateType::BF16 {
            return self.add_to::<16>(low) >> 16 | self.after(1).add_to::<16>(high) & 0xFFFF_0000;
        }
        // Scaled by 2^-112, an f32 has the exponent bits of an f16, so subnormals line up too.
        const DOWN: f32 = f32::from_bits((127 - 112) << 23);
        let cut = |dither: Self, value: f32| {
            f32::from_bits(dither.add_to::<13>(value * DOWN) & !0x1FFF) * (1.0 / DOWN)
        };
        f16::round_pair([cut(self, low), cut(self.after(1), high)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TYPES: [StateType; 2] = [StateType::BF16, StateType::F16];

    fn rounded(element: StateType, dither: Dither, value: f32) -> [f32; 2] {
        element.widen_pair(dither.round_pair(element, [value; 2]))
    }

    #[test]
    fn what_the_type_holds_is_unchanged() {
        for (element, dither) in TYPES.into_iter().flat_map(|it| [(it, 0), (it, u32::MAX)]) {
            let exact = (0..=0xFFFF).map(|bits| element.widen_pair(bits)[0]);
            for value in exact.chain([0x7FFF_FFFF, u32::MAX].map(f32::from_bits)) {
                for found in rounded(element, Dither(dither), value) {
                    assert!(found.to_bits() == value.to_bits() || found.is_nan() && value.is_nan());
                }
            }
        }
        assert_eq!(rounded(StateType::F16, Dither(0), -7e4), [f32::NEG_INFINITY; 2]);
    }

    #[test]
    fn the_short_way_to_bf16_gives_the_same_bits() {
        for index in 0..1u32 << 16 {
            let dither = Dither(index.wrapping_mul(0x85EB_CA6B));
            let pair = [index.wrapping_mul(GOLDEN), index << 16 | 0xFFFF].map(f32::from_bits);
            if !pair.into_iter().any(f32::is_nan) {
                assert_eq!(
                    dither.round_numbers_to_bf16(pair),
                    dither.round_pair(StateType::BF16, pair)
                );
            }
        }
    }

    #[test]
    fn the_mean_is_the_value() {
        for element in TYPES {
            for value in [0.9999f32, -1.0003, 12345.678, 3.3e-6, -2e-8] {
                let each = |index: u32| f64::from(rounded(element, Dither(index << 16), value)[1]);
                let mean = (0..1 << 16).map(each).sum::<f64>() / 65536.0;
                let bound = 1e-7 * f64::from(value.abs()) + 1e-11;
                assert!((mean - f64::from(value)).abs() < bound, "{value} became {mean}");
            }
        }
    }
}
