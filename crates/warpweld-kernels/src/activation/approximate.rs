//! Formulas for bf16, which use the GPU's approximate `ex2` and `rcp`, and a third of the instructions.
//!
//! PTX bounds the errors of those instructions, but does not fix their bits. The constants here are chosen
//! so that, for every bf16 input, all results within the bounds round to the same bf16. The test below
//! checks that, and must pass after any change to a constant or to the order of the operations.
//!
//! All but the sigmoid take `half`, which is `x / 2` rounded to bf16. For a tiny `x` they multiply it by
//! nearly 1. Multiplying `x` by nearly 1/2 would put subnormal results on ties.

use core::f32::consts::LOG2_E;

use warpweld_simt::math::{approximate_exp2, approximate_reciprocal, fma, magnitude, negated};

use super::portable::{polynomial, step};

/// The approximate instructions. The test replaces them by others that are as wrong as PTX allows.
pub(super) trait Instructions: Copy {
    fn exp2(self, x: f32) -> f32;
    fn reciprocal(self, x: f32) -> f32;
}

/// The device's own instructions.
#[derive(Clone, Copy)]
pub(super) struct Native;

impl Instructions for Native {
    #[cfg_attr(gpu, inline(always))]
    fn exp2(self, x: f32) -> f32 {
        approximate_exp2(x)
    }

    #[cfg_attr(gpu, inline(always))]
    fn reciprocal(self, x: f32) -> f32 {
        approximate_reciprocal(x)
    }
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn sigmoid(x: f32, by: impl Instructions) -> f32 {
    /// Exactly 1 would leave the results of small powers of two too close to a tie.
    const ONE: f32 = 0.9999995;
    by.reciprocal(by.exp2(x * -LOG2_E) + ONE)
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn silu(half: f32, by: impl Instructions) -> f32 {
    /// Exactly 1/2 would leave the results of 2^-7 and -2^-8 too close to a tie.
    const HALF: f32 = 0.50000024;
    half * by.reciprocal(fma(by.exp2(half * (-2.0 * LOG2_E)), 0.5, HALF))
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn gelu_tanh(half: f32, by: impl Instructions) -> f32 {
    // These are `-4 log2(e) sqrt(2 / π)`, and `4 * 0.044715` times that.
    let exponent = half * polynomial(half * half, [-4.6044164, -0.82354593]);
    half * by.reciprocal(fma(by.exp2(exponent), 0.5, 0.5))
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn gelu_erf(half: f32, by: impl Instructions) -> f32 {
    /// `log2(2 Φ(-2 a)) / a`, fitted so that the result is correctly rounded for `x > -2.8`, and is one of
    /// the correct value's neighbours below that.
    const TAIL: [f32; 7] =
        [-2.3019843, -1.8387827, -0.417292, 0.119511224, -0.021523846, 0.002120509, -8.609837e-5];
    let a = magnitude(half);
    half * magnitude(fma(step(half), 2.0, negated(by.exp2(polynomial(a, TAIL) * a))))
}

#[cfg(test)]
mod tests {
    extern crate std;

    use half::bf16;
    use warpweld_simt::convert::model;

    use super::*;

    /// Instructions whose results are so many units in the last place from the correctly rounded ones.
    #[derive(Clone, Copy)]
    struct Wrong {
        exp2: i32,
        reciprocal: i32,
    }

    /// Moves a result that has no sign, and flushes it to 0 if it is subnormal.
    fn moved(exact: f64, units: i32) -> f32 {
        let bits = ((exact as f32).to_bits() as i32).saturating_add(units);
        let moved = f32::from_bits(bits.clamp(0, f32::INFINITY.to_bits() as i32) as u32);
        match moved.is_subnormal() {
            _ if exact.is_nan() => f32::NAN,
            true => 0.0,
            false => moved,
        }
    }

    impl Instructions for Wrong {
        fn exp2(self, x: f32) -> f32 {
            moved(f64::from(x).exp2(), self.exp2)
        }

        fn reciprocal(self, x: f32) -> f32 {
            moved(1.0 / f64::from(x), self.reciprocal)
        }
    }

    #[test]
    fn every_error_that_ptx_allows_rounds_to_the_same_bf16() {
        for input in (0..=u16::MAX).map(|bits| bf16::from_bits(bits).to_f32()) {
            let results = |by: Wrong| {
                [sigmoid(input, by), silu(input, by), gelu_tanh(input, by), gelu_erf(input, by)]
                    .map(model::bf16)
            };
            let expected = results(Wrong { exp2: 0, reciprocal: 0 });
            for exp2 in -2..=2 {
                for reciprocal in -1..=1 {
                    assert_eq!(results(Wrong { exp2, reciprocal }), expected, "of {input:e}");
                }
            }
        }
    }
}
