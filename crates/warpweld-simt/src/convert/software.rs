//! Exact conversions made of ordinary arithmetic, for targets that have no instruction.

use crate::math::{fma, min_magnitude};

/// Rounds to E4M3, as [`super::e4m3x2`] does.
#[inline(always)]
pub fn e4m3(x: f32) -> u32 {
    /// The `f32` exponent field of 2^-6, below which E4M3's step stops shrinking.
    const LEAST_NORMAL: u32 = 121;
    let magnitude = min_magnitude(x, 448.0);
    let exponent = (magnitude.to_bits() >> 23).max(LEAST_NORMAL);
    // One ulp of `anchor` is E4M3's step at this magnitude, so the addition does the rounding.
    let anchor = f32::from_bits((exponent + 20) << 23);
    let steps = (magnitude + anchor).to_bits() - anchor.to_bits();
    let code = ((exponent - LEAST_NORMAL) << 3) + steps;
    if x.is_nan() { 0x7F } else { code | (x.to_bits() >> 24 & 0x80) }
}

/// Widens an E4M3 exactly.
#[inline(always)]
pub fn from_e4m3(code: u8) -> f32 {
    let bits = u32::from(code);
    let tiny = f32::from_bits((bits & 0x80) << 24 | (bits & 0x7F) << 20);
    if bits & 0x7F == 0x7F { f32::NAN } else { tiny * from_e8m0(127 + 120) }
}

/// Rounds to E2M1, as [`super::scaled_e2m1x8`] does. No NaN may have its sign bit set.
#[inline(always)]
pub fn e2m1x8(values: [f32; 8]) -> u32 {
    /// One ulp of this number is 1, so adding it rounds to an integer, ties to even.
    const ANCHOR: f32 = (1 << 23) as f32;
    let (mut codes, mut anchors) = (0u32, 0u32);
    for i in 0..8 {
        let x = values[7 - i];
        // Up to 6, the code is a concave function of the value with three linear pieces, so it is
        // the least of three lines.
        let capped = min_magnitude(x, 6.0);
        let below_2 = fma(capped, 2.0, ANCHOR);
        let below_4 = capped + (ANCHOR + 2.0);
        let below_6 = fma(capped, 0.5, ANCHOR + 4.0);
        let code = below_2.min(below_4).min(below_6);
        codes = ((codes << 1 | x.to_bits() >> 31) << 3).wrapping_add(code.to_bits());
        anchors = (anchors << 4).wrapping_add(ANCHOR.to_bits());
    }
    codes.wrapping_sub(anchors)
}

/// Widens the E2M1 in the low four bits exactly.
#[inline(always)]
pub fn from_e2m1(code: u32) -> f32 {
    f32::from_bits((code & 8) << 28 | (code & 7) << 22) * from_e8m0(127 + 126)
}

/// Rounds `|x|` up to a power of two in UE8M0, saturating. NaN becomes 255.
#[inline(always)]
pub fn e8m0_up(x: f32) -> u8 {
    if x.is_nan() {
        u8::MAX
    } else if x.abs() <= from_e8m0(0) {
        0
    } else {
        ((x.abs().to_bits() + 0x7F_FFFF) >> 23).min(254) as u8
    }
}

/// Widens a UE8M0 to `2^(byte - 127)`, which for byte 0 is subnormal. Byte 255 is NaN.
#[inline(always)]
pub fn from_e8m0(byte: u8) -> f32 {
    if byte == u8::MAX { f32::NAN } else { f32::from_bits((u32::from(byte) << 23).max(1 << 22)) }
}
