//! States of 8 bits. An element is its *code*, an INT8 or an E4M3, times the `f32` scale of its row.
//!
//! The scale maps the row's largest magnitude to the largest code, and the codes are
//! [rounded stochastically](super::dither). A row that holds NaN or infinity gets a scale of NaN,
//! because INT8 has no code for either.

use bytemuck::cast;
use warpweld_simt::convert::{e4m3x2, from_e4m3x2, permute_bytes};
use warpweld_simt::math::{approximate_reciprocal, fma, max_magnitude_or_nan};

use super::dither::Dither;
use super::states::StateType;

/// Added to this number, a code and 14 bits of its fraction are the low bits of an `f32`, in two's
/// complement.
const FIXED_POINT: f32 = 768.0;
const FRACTION_BITS: u32 = 14;
/// The bits of an `f32`'s mantissa that E4M3 lacks.
const BELOW_E4M3: u32 = (1 << 20) - 1;

/// The scale of one row.
#[derive(Clone, Copy)]
pub(crate) struct RowScale {
    pub value: f32,
    inverse: f32,
}

impl StateType {
    /// The scale of a row whose largest magnitude is `amax`. It is never subnormal, because its
    /// inverse would be infinite.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn row_scale(self, amax: f32) -> RowScale {
        let per_code = if self == Self::INT8 { 1.0 / 127.0 } else { 1.0 / 448.0 };
        let value = max_magnitude_or_nan(fma(amax, per_code, amax * 0.0), f32::MIN_POSITIVE);
        RowScale { value, inverse: approximate_reciprocal(value) }
    }

    /// Widens four codes exactly.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn widen_codes(self, codes: u32) -> [f32; 4] {
        match self {
            Self::INT8 => [0, 8, 16, 24].map(|shift| f32::from((codes >> shift) as i8)),
            _ => cast([from_e4m3x2(codes as u16), from_e4m3x2((codes >> 16) as u16)]),
        }
    }

    /// Turns a dither into the word that [`Self::round_codes`] adds before it cuts a value off.
    ///
    /// The word stays clear of both 0 and a whole step. So the error of the scale's inverse can
    /// neither move a value that is a code already, nor carry the largest one out of range.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn rounding_offset(self, dither: Dither) -> u32 {
        match self {
            Self::INT8 => FIXED_POINT.to_bits() | 2 | dither.fraction::<FRACTION_BITS>() & !3,
            _ => 16 | dither.fraction::<20>() & !31,
        }
    }

    /// Rounds four values of one row to codes. The subnormal codes of E4M3, which are below 1/28672
    /// of the row's largest, are in effect rounded to nearest.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn round_codes(self, values: [f32; 4], scale: RowScale, offsets: [u32; 4]) -> u32 {
        if self == Self::INT8 {
            let fixed = |at: usize| fma(values[at], scale.inverse, f32::from_bits(offsets[at]));
            // The two middle bytes of each sum hold its code, which the shift moves to the upper one.
            let [low, high] = [0, 2].map(|at| {
                permute_bytes::<0x6521>(fixed(at).to_bits(), fixed(at + 1).to_bits())
                    << (16 - FRACTION_BITS)
            });
            return permute_bytes::<0x7531>(low, high);
        }
        let cut = |at: usize| {
            let bits = (values[at] * scale.inverse).to_bits();
            f32::from_bits(bits.wrapping_add(offsets[at]) & !BELOW_E4M3)
        };
        cast([e4m3x2(cut(0), cut(1)), e4m3x2(cut(2), cut(3))])
    }
}

#[cfg(test)]
mod tests {
    use warpweld_sim::{Config, Launch, Machine};

    use super::*;

    /// Runs a check in one thread of a kernel, because the conversions ask which target they are on.
    fn in_a_kernel(check: fn()) {
        let stream = Machine::new(Config::default()).unwrap().add_gpu().stream();
        let body = move || {
            if warpweld_simt::warp::lane_id() == 0 {
                check()
            }
        };
        stream.launch(Launch::new("check", 1, 32, body)).unwrap();
        stream.synchronize().unwrap();
    }

    fn stored(element: StateType, amax: f32, value: f32, dither: u32) -> f32 {
        let (scale, offset) = (element.row_scale(amax), element.rounding_offset(Dither(dither)));
        element.widen_codes(element.round_codes([value; 4], scale, [offset; 4]))[3]
    }

    #[test]
    fn a_code_stays_as_it_is() {
        in_a_kernel(|| {
            for (element, largest) in [(StateType::INT8, 127.0), (StateType::E4M3, 448.0)] {
                for scale in (1..400).map(|step| 1.37f32.powi(step - 200)) {
                    let codes = (0..256).map(|bits| element.widen_codes(bits)[0]);
                    for code in codes.filter(|code| code.abs() <= largest) {
                        for dither in [0, u32::MAX] {
                            assert_eq!(
                                stored(element, largest * scale, code * scale, dither),
                                code
                            );
                        }
                    }
                }
            }
        });
    }

    #[test]
    fn the_mean_is_the_value() {
        in_a_kernel(|| {
            for element in [StateType::INT8, StateType::E4M3] {
                for value in [2.9999f32, -1.0003, 0.123456, -3e-3, 2e-4] {
                    let each = |index: u32| f64::from(stored(element, 3.0, value, index << 16));
                    let mean = (0..1 << 16).map(each).sum::<f64>() / 65536.0;
                    let found = mean * f64::from(element.row_scale(3.0).value);
                    assert!((found - f64::from(value)).abs() < 6e-6, "{value} became {found}");
                }
            }
        });
    }
}
