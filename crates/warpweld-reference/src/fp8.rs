//! E4M3 and its quantizers.

use std::sync::LazyLock;

use crate::Storage;

const MAX: f32 = 448.0;
const NAN_CODE: u8 = 0x7F;

/// The value of a code.
pub fn decode(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 0xF), f32::from(code & 7));
    let magnitude = match exponent {
        _ if code & 0x7F == NAN_CODE => f32::NAN,
        0 => mantissa * 2f32.powi(-9),
        _ => (8.0 + mantissa) * 2f32.powi(exponent - 10),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

/// The nearest code, the even one on a tie. It saturates, and keeps the sign of a zero.
pub fn encode(value: f32) -> u8 {
    static MIDPOINTS: LazyLock<Vec<f32>> = LazyLock::new(|| {
        (1..NAN_CODE).map(|code| (decode(code - 1) + decode(code)) / 2.0).collect()
    });
    if value.is_nan() {
        return NAN_CODE;
    }
    let below = MIDPOINTS.partition_point(|&midpoint| midpoint < value.abs());
    let tied = MIDPOINTS.get(below) == Some(&value.abs());
    let code = (below + usize::from(tied && below % 2 == 1)) as u8;
    if value.is_sign_negative() { code | 0x80 } else { code }
}

/// Quantizes with one multiplier.
pub fn quantize<T: Storage>(values: &[T], multiplier: f32) -> Vec<u8> {
    values.iter().map(|value| encode(value.widen() * multiplier)).collect()
}

/// Quantizes each row by its own largest magnitude. Returns the codes and the decode scales.
pub fn quantize_per_token<T: Storage>(values: &[T], hidden: usize) -> (Vec<u8>, Vec<f32>) {
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for row in values.chunks(hidden) {
        let floor = T::round_from(1e-6).widen();
        let amax = row.iter().map(|value| value.widen().abs()).fold(floor, f32::max);
        codes.extend(quantize(row, MAX / amax));
        scales.push(amax / MAX);
    }
    (codes, scales)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_its_own_nearest() {
        for code in (0..=u8::MAX).filter(|code| code & 0x7F != NAN_CODE) {
            assert_eq!(encode(decode(code)), code);
        }
    }

    #[test]
    fn limits_and_ties_are_those_of_the_format() {
        assert_eq!([decode(0x7E), decode(0x08), decode(0x01)], [448.0, 0.015625, 0.001953125]);
        let cases =
            [(f32::INFINITY, 0x7E), (-465.0, 0xFE), (17.0, 0x58), (19.0, 0x5A), (-1e-9, 0x80)];
        for (value, code) in cases {
            assert_eq!(encode(value), code, "{value}");
        }
    }
}
