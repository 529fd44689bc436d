//! Exact conversions made of ordinary arithmetic, for targets that have no instruction.

use crate::math::{magnitude, min_magnitude, mul};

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
    /// Floats are 1 apart below this and 2 apart above it, as E2M1's values are around 4.
    const EDGE: f32 = (1 << 24) as f32;
    /// Multiplying by this gives a subnormal number whose bits count halves.
    const TO_HALVES: f32 = f32::from_bits(2);
    // The first candidate is right up to 2 and the second from there on, and neither is ever too small.
    let code = |x: f32| {
        let halves = mul(magnitude(x), TO_HALVES).to_bits();
        let from_two = (magnitude(x) + (EDGE - 4.0)).to_bits().wrapping_sub(EDGE.to_bits() - 6);
        halves.min(from_two) as i32
    };
    let (mut codes, mut signs) = (0, 0);
    for pair in (0..4).rev() {
        let (low, high) = (values[2 * pair], values[2 * pair + 1]);
        codes = push_i4x2(codes, code(low), code(high));
        // A float's bits saturate to an integer that has the float's sign.
        signs = push_i4x2(signs, low.to_bits() as i32, high.to_bits() as i32);
    }
    codes | signs & 0x8888_8888
}

/// Shifts `word` up by a byte, and fills that with two integers that are saturated to 4 bits.
/// PTX: `cvt.pack.sat.s4.s32.b32`.
#[inline(always)]
fn push_i4x2(word: u32, low: i32, high: i32) -> u32 {
    arithmetic!("cvt.pack.sat.s4.s32.b32 {}, {}, {}, {};", reg32, [reg32 high, reg32 low, reg32 word],
        cpu => word << 8 | (high.clamp(-8, 7) as u32 & 15) << 4 | low.clamp(-8, 7) as u32 & 15)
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
