//! CPU models of the conversion instructions, for one value at a time.

/// Models `cvt.rn.bf16.f32`.
#[inline]
pub fn bf16(x: f32) -> u16 {
    if x.is_nan() { 0x7FFF } else { half::bf16::from_f32(x).to_bits() }
}

/// Models `cvt.rn.f16.f32`.
#[inline]
pub fn f16(x: f32) -> u16 {
    if x.is_nan() { 0x7FFF } else { half::f16::from_f32(x).to_bits() }
}

/// Models `cvt.rni.sat.s8.f32`.
#[inline]
pub fn i8(x: f32) -> i8 {
    x.round_ties_even() as i8
}

/// Models `cvt.rn.satfinite.e4m3x2.f32`.
#[inline]
pub fn e4m3(x: f32) -> u8 {
    if x.is_nan() { 0x7F } else { magnitude(x, 3, -6).min(0x7E) as u8 | sign(x) << 7 }
}

/// Models `cvt.rn.satfinite.e2m1x2.f32`.
#[inline]
pub fn e2m1(x: f32) -> u8 {
    if x.is_nan() { 7 } else { magnitude(x, 1, 0).min(7) as u8 | sign(x) << 3 }
}

/// Models `cvt.rn.f16x2.e4m3x2`, and widens the result to `f32`.
#[inline]
pub fn from_e4m3(code: u8) -> f32 {
    let (exponent, mantissa) = (code >> 3 & 15, u32::from(code & 7));
    let steps = if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) };
    let magnitude = if code & 0x7F == 0x7F { f32::NAN } else { steps as f32 / 512.0 };
    if code < 0x80 { magnitude } else { -magnitude }
}

#[inline]
fn sign(x: f32) -> u8 {
    x.is_sign_negative().into()
}

/// The code nearest to `|x|`, in a float format that has no upper limit and whose least normal
/// value is `2^least_exponent`.
#[inline]
fn magnitude(x: f32, mantissa_bits: i32, least_exponent: i32) -> i32 {
    let bits = x.abs().to_bits() as i32;
    let (exponent, significand) = ((bits >> 23) - 127, bits & 0x7F_FFFF | 1 << 23);
    let binade = exponent.max(least_exponent);
    let dropped = (23 - mantissa_bits + binade - exponent).min(30);
    let below_half = (1 << (dropped - 1)) - 1;
    let steps = (significand + below_half + (significand >> dropped & 1)) >> dropped;
    ((binade - least_exponent) << mantissa_bits) + steps
}
