//! Conversions between `f32` and narrower floats, two at a time. `lo` is the one at the lower
//! address. All round to nearest, ties to even, and keep subnormals.

#[cfg(not(target_arch = "nvptx64"))]
use half::{bf16, f16};

/// PTX: `cvt.rn.bf16x2.f32`. Every NaN becomes `0x7FFF`.
#[inline(always)]
pub fn bf16x2(lo: f32, hi: f32) -> u32 {
    arithmetic!("cvt.rn.bf16x2.f32 {}, {}, {};", reg32, [reg32 hi, reg32 lo],
        cpu => model_pair(lo, hi, |x| bf16::from_f32(x).to_bits()))
}

/// PTX: `cvt.rn.f16x2.f32`. Every NaN becomes `0x7FFF`.
#[inline(always)]
pub fn f16x2(lo: f32, hi: f32) -> u32 {
    arithmetic!("cvt.rn.f16x2.f32 {}, {}, {};", reg32, [reg32 hi, reg32 lo],
        cpu => model_pair(lo, hi, |x| f16::from_f32(x).to_bits()))
}

#[cfg(not(target_arch = "nvptx64"))]
fn model_pair(lo: f32, hi: f32, round: fn(f32) -> u16) -> u32 {
    let half = |x: f32| u32::from(if x.is_nan() { 0x7FFF } else { round(x) });
    half(lo) | half(hi) << 16
}

/// Widens two `bf16` exactly.
#[inline(always)]
pub fn from_bf16x2(pair: u32) -> [f32; 2] {
    [f32::from_bits(pair << 16), f32::from_bits(pair & 0xFFFF_0000)]
}

/// Widens two `f16` exactly. PTX: `cvt.f32.f16`.
#[inline(always)]
pub fn from_f16x2(pair: u32) -> [f32; 2] {
    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        arithmetic!("cvt.f32.f16 {}, {};", reg32, [reg16 bits], cpu => f16::from_bits(bits).to_f32())
    }
    [widen(pair as u16), widen((pair >> 16) as u16)]
}

/// Rounds to E4M3, saturating at ±448. Every NaN becomes `0x7F`.
///
/// PTX: `cvt.rn.satfinite.e4m3x2.f32`. Targets before `sm_90` run the model.
#[inline(always)]
pub fn e4m3x2(lo: f32, hi: f32) -> u16 {
    #[cfg(all(target_arch = "nvptx64", target_feature = "sm_90"))]
    return arithmetic!("cvt.rn.satfinite.e4m3x2.f32 {}, {}, {};", reg16, [reg32 hi, reg32 lo],
        cpu => ());
    #[cfg(not(all(target_arch = "nvptx64", target_feature = "sm_90")))]
    return (model_e4m3(lo) | model_e4m3(hi) << 8) as u16;
}

#[cfg(not(all(target_arch = "nvptx64", target_feature = "sm_90")))]
#[inline(always)]
fn model_e4m3(x: f32) -> u32 {
    /// The `f32` exponent field of 2^-6, below which E4M3's step stops shrinking.
    const LEAST_NORMAL: u32 = 121;
    let magnitude = x.abs().min(448.0);
    let exponent = (magnitude.to_bits() >> 23).max(LEAST_NORMAL);
    // This number's last place is E4M3's step here, so the adder does the rounding.
    let anchor = f32::from_bits((exponent + 20) << 23);
    let steps = (magnitude + anchor).to_bits() - anchor.to_bits();
    let code = ((exponent - LEAST_NORMAL) << 3) + steps;
    if x.is_nan() { 0x7F } else { code | (x.to_bits() >> 24 & 0x80) }
}
