//! Runs the conversions over a range of bit patterns, and keeps a checksum for each conversion.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::convert::{self, software};
use warpweld_simt::global::DevPtr;
use warpweld_simt::{hint, thread};

/// The conversions, in the order of their checksums.
pub const NAMES: [&str; 7] = ["bf16", "f16", "e4m3", "e2m1", "i8", "e8m0", "from e4m3"];

/// The parameters of [`crate::sweep_conversions`]. Thread `t` converts `8 * groups` patterns, from
/// `start + t * stride` on.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SweepParams {
    /// Receives each thread's checksums.
    pub checksums: DevPtr<u32>,
    /// The distance between the first patterns of neighbouring threads.
    pub stride: u32,
    /// The number of groups of 8 patterns that each thread converts.
    pub groups: u32,
    /// The multiplier 1. It is a parameter so that the compiler cannot fold it.
    pub one: f32,
    /// The first pattern of thread 0.
    pub start: u32,
}

/// Adds a word to a checksum. Changing any one word changes the result.
#[inline(always)]
pub fn mix(checksum: u32, word: u32) -> u32 {
    (checksum.rotate_left(13) ^ word).wrapping_mul(0x9E37_79B1)
}

/// Computes the running thread's checksums.
///
/// # Safety
/// `checksums` has one word for each of [`NAMES`], for each thread of the grid.
#[inline(always)]
pub unsafe fn sweep(params: &SweepParams) {
    let mut sums = [0; NAMES.len()];
    let first = params.start.wrapping_add(thread::index_1d().wrapping_mul(params.stride));
    for group in 0..params.groups {
        hint::no_unroll();
        let bits = [0, 1, 2, 3, 4, 5, 6, 7].map(|i| first.wrapping_add(8 * group + i));
        let x = bits.map(f32::from_bits);
        for i in (0..4).map(|pair| 2 * pair) {
            sums[0] = mix(sums[0], convert::bf16x2(x[i], x[i + 1]));
            sums[1] = mix(sums[1], convert::f16x2(x[i], x[i + 1]));
            sums[2] = mix(sums[2], convert::e4m3x2(x[i], x[i + 1]).into());
            let pair = [software::e8m0_up(x[i]), software::e8m0_up(x[i + 1])];
            sums[5] = mix(sums[5], u16::from_le_bytes(pair).into());
        }
        sums[3] = mix(sums[3], convert::scaled_e2m1x8(x, params.one));
        sums[4] = mix(sums[4], convert::i8x4([x[0], x[1], x[2], x[3]]));
        sums[4] = mix(sums[4], convert::i8x4([x[4], x[5], x[6], x[7]]));
        let canonical = |value: f32| if value.is_nan() { u32::MAX } else { value.to_bits() };
        let [low, high] = convert::from_e4m3x2((bits[0] >> 3) as u16).map(canonical);
        sums[6] = mix(mix(sums[6], low), high);
    }
    for own in 0..NAMES.len() as u32 {
        let index = NAMES.len() as u32 * thread::index_1d() + own;
        // SAFETY: the caller guarantees that this thread's checksums are in bounds.
        unsafe { params.checksums.at(index).store(sums[own as usize]) };
    }
}
