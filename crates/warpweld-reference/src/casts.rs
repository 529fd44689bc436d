//! Conversions to and from the quantized element types, defined by their tables of values.

use std::sync::LazyLock;

/// The type of a quantized element. In this crate each code takes one byte, even in FP4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// A signed 8-bit integer.
    Int8,
    /// FP8 with 4 exponent bits and 3 mantissa bits.
    E4m3,
    /// FP4 with 2 exponent bits and 1 mantissa bit.
    E2m1,
}

const E2M1_VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const E4M3_NAN: u8 = 0x7F;
static E4M3_VALUES: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let value = |code: u8| match (i32::from(code >> 3), f32::from(code & 7)) {
        (0, mantissa) => mantissa * 2f32.powi(-9),
        (exponent, mantissa) => (8.0 + mantissa) * 2f32.powi(exponent - 10),
    };
    (0..E4M3_NAN).map(value).collect()
});

impl Code {
    /// The magnitude to which a scale maps a block's amax.
    pub fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::E4m3 => 448.0,
            Self::E2m1 => 6.0,
        }
    }

    /// Rounds to the nearest code, ties to even, and saturates. The float types keep the sign of a
    /// zero.
    pub fn encode(self, value: f32) -> u8 {
        let (values, sign, nan) = match self {
            Self::Int8 if value.is_nan() => return 0,
            Self::Int8 => return value.clamp(-128.0, 127.0).round_ties_even() as i8 as u8,
            Self::E4m3 => (&E4M3_VALUES[..], 0x80, E4M3_NAN),
            Self::E2m1 => (&E2M1_VALUES[..], 8, 7),
        };
        if value.is_nan() {
            return nan;
        }
        let above = values.partition_point(|&known| known < value.abs()).clamp(1, values.len() - 1);
        let midpoint = (values[above - 1] + values[above]) / 2.0;
        let goes_up = value.abs() > midpoint || (value.abs() == midpoint && above % 2 == 0);
        (above - 1 + usize::from(goes_up)) as u8 | if value.is_sign_negative() { sign } else { 0 }
    }

    /// The value of a code.
    pub fn decode(self, code: u8) -> f32 {
        let (values, sign) = match self {
            Self::Int8 => return f32::from(code as i8),
            Self::E4m3 => (&E4M3_VALUES[..], 0x80),
            Self::E2m1 => (&E2M1_VALUES[..], 8),
        };
        let magnitude = values.get(usize::from(code & !sign)).copied().unwrap_or(f32::NAN);
        if code & sign == 0 { magnitude } else { -magnitude }
    }

    /// Packs codes as they are stored. FP4 has two codes in a byte, with the first in the low four
    /// bits.
    pub fn pack(self, codes: &[u8]) -> Vec<u8> {
        match self {
            Self::E2m1 => codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(),
            _ => codes.to_vec(),
        }
    }

    /// The reverse of [`Self::pack`].
    pub fn unpack(self, bytes: &[u8]) -> Vec<u8> {
        match self {
            Self::E2m1 => bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).collect(),
            _ => bytes.to_vec(),
        }
    }
}

/// The value of a UE8M0.
pub fn from_e8m0(byte: u8) -> f32 {
    if byte == u8::MAX { f32::NAN } else { 2f64.powi(i32::from(byte) - 127) as f32 }
}

/// Rounds `|value|` up to a power of two in UE8M0, saturating.
pub fn e8m0_up(value: f32) -> u8 {
    e8m0(value, |fraction| fraction > 1.0, 0)
}

/// Rounds to UE8M0 by any rule, saturating. For `|value| = f * 2^e` with `1 <= f < 2`, the result
/// stands for `2^(e - less)`, or for twice that if `is_raised(f)`.
pub fn e8m0(value: f32, is_raised: impl Fn(f64) -> bool, less: i32) -> u8 {
    let magnitude = f64::from(value.abs());
    if !magnitude.is_finite() {
        return if value.is_nan() { 255 } else { 254 };
    }
    // Every nonzero `f32` is a normal `f64`. Zero gets an exponent far below the range, and so
    // saturates.
    let exponent = (magnitude.to_bits() >> 52) as i32 - 1023;
    let fraction = f64::from_bits(magnitude.to_bits() & ((1 << 52) - 1) | 1f64.to_bits());
    ((exponent - less + i32::from(is_raised(fraction))).clamp(-127, 127) + 127) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_its_own_nearest() {
        for (code, last) in [(Code::Int8, 255), (Code::E4m3, 255), (Code::E2m1, 15)] {
            for bits in (0..=last).filter(|&bits| !code.decode(bits).is_nan()) {
                assert_eq!(code.encode(code.decode(bits)), bits);
            }
        }
        assert!((0..=255).all(|byte| e8m0_up(from_e8m0(byte)) == byte));
    }

    #[test]
    fn limits_and_ties_are_those_of_the_formats() {
        let e4m3 = [f32::INFINITY, -465.0, 17.0, 19.0, -1e-9].map(|x| Code::E4m3.encode(x));
        assert_eq!(e4m3, [0x7E, 0xFE, 0x58, 0x5A, 0x80]);
        let e2m1 = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -0.1].map(|x| Code::E2m1.encode(x));
        assert_eq!(e2m1, [0, 2, 2, 4, 4, 6, 6, 8]);
        let int8 = [0.5, 1.5, -300.0, f32::NAN].map(|x| Code::Int8.encode(x) as i8);
        assert_eq!(int8, [0, 2, -128, 0]);
        assert_eq!(Code::E2m1.pack(&[1.0, -6.0].map(|x| Code::E2m1.encode(x))), [0xF2]);
    }
}
