//! Exact conversions made of ordinary arithmetic, for targets that have no instruction.

use crate::math::{magnitude, min_magnitude, saturating_fma};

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
    /// From here on floats are 1 apart, and just below they are 1/2 apart, as E2M1's values are around 2.
    const EDGE: f32 = (1 << 23) as f32;
    /// The distance from 1 to the float below it.
    const GAP: f32 = f32::EPSILON / 2.0;
    /// Just under half a `GAP` for every 5, because 5 itself rounds down.
    const SLOPE: f32 = 0.1f32.next_down() * GAP;
    // Each candidate is the bits of 1.0, less the distance of its code from 7. The first is right up to 4.5,
    // and the second from 3.5 on. For a NaN the second is 0, whose low half is that of 1.0.
    let below_seven = |x: f32| {
        let offset = 1f32.to_bits().wrapping_sub(EDGE.to_bits() + 3);
        let small = (magnitude(x) + (EDGE - 2.0)).to_bits().wrapping_add(offset);
        small.min(saturating_fma(magnitude(x), SLOPE, 1.0 - GAP).to_bits())
    };
    let (mut distances, mut signs) = ([0u32; 2], 0);
    for i in (0..8).rev() {
        distances[i / 4] = (distances[i / 4] << 4).wrapping_sub(below_seven(values[i]));
        if i % 2 == 0 {
            // A float's bits saturate to an integer that has the float's sign.
            signs = push_i4x2(signs, values[i].to_bits() as i32, values[i + 1].to_bits() as i32);
        }
    }
    // LLVM would spread these masks over the sums, and take twice the instructions.
    let [low, high] = distances;
    arithmetic!(
        "{{ .reg .b32 d; prmt.b32 d, {1}, {2}, 0x5410; lop3.b32 {0}, d, {3}, 0x77777777, 0x4E; }}",
        reg32,
        [reg32 low, reg32 high, reg32 signs],
        cpu => !(low & 0xFFFF | high << 16) & 0x7777_7777 | signs & 0x8888_8888
    )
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
