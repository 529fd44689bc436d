//! FP8 (E4M3) with one scale for the tensor or one for each row.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::convert::e4m3x2;
use warpweld_simt::global::DevPtr;

use crate::element::{Element, PACK};
use crate::matrix::{Matrix, Slot};
use crate::row::Sink;

const E4M3_MAX: f32 = 448.0;

/// What [`Fp8::scale`] points to.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Scaling(u32);

impl Scaling {
    /// Nothing: there is no FP8 output.
    pub const OFF: Self = Self(0);
    /// The number that values are multiplied by.
    pub const ENCODE: Self = Self(1);
    /// Its reciprocal.
    pub const DECODE: Self = Self(2);
    /// One decode scale for each row, which the kernel writes.
    pub const PER_TOKEN: Self = Self(3);
}

/// `q = e4m3(y * multiplier)`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fp8 {
    /// Receives one byte for each element.
    pub codes: Matrix,
    /// See [`Scaling`].
    pub scale: DevPtr<u32>,
    /// Where the multiplier comes from.
    pub scaling: Scaling,
    /// Unused.
    pub padding: u32,
}

impl Sink for Fp8 {
    #[inline(always)]
    fn needs_amax(&self) -> bool {
        self.scaling == Scaling::PER_TOKEN
    }

    #[inline(always)]
    unsafe fn load_scale(&self) -> f32 {
        let given = self.scaling == Scaling::ENCODE || self.scaling == Scaling::DECODE;
        // SAFETY: these two modes point to one readable `f32`.
        if given { f32::from_bits(unsafe { self.scale.load() }) } else { 1.0 }
    }

    #[inline(always)]
    fn static_multiplier(&self, scale: f32) -> f32 {
        if self.scaling == Scaling::DECODE { 1.0 / scale } else { scale }
    }

    #[inline(always)]
    unsafe fn row_multiplier<T: Element>(&self, row: u32, amax: f32, leader: bool) -> f32 {
        let amax = amax.max(T::AMAX_FLOOR);
        if leader {
            // SAFETY: there is a scale for each row, and one leader.
            unsafe { self.scale.at(row).store((amax / E4M3_MAX).to_bits()) };
        }
        E4M3_MAX / amax
    }

    #[inline(always)]
    unsafe fn store<T: Element>(&self, at: Slot, y: T::Pack, multiplier: f32) {
        if self.scaling == Scaling::OFF {
            return;
        }
        let y = T::widen(y);
        let pairs: [u16; 4] = from_fn(|i| e4m3x2(y[2 * i] * multiplier, y[2 * i + 1] * multiplier));
        let to = self.codes.address::<u8>(at);
        // SAFETY: the caller vouches for the slot, which is aligned to 8 unless elementwise.
        unsafe {
            let Some(count) = at.elementwise else {
                return to.cast::<[u32; 2]>().store(cast(pairs));
            };
            let codes: [u8; PACK] = cast(pairs);
            for i in 0..PACK {
                if (i as u32) < count {
                    to.at(i as u32).store(codes[i]);
                }
            }
        }
    }
}
