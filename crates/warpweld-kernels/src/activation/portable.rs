//! Formulas whose every step is rounded as IEEE 754 says, and which therefore give the same bits anywhere.
//!
//! Each is within a few units in the last place of an `f32`. None subtracts nearly equal numbers, so the
//! negative tails keep their relative accuracy. The last [`mul`] gives every NaN the same bits.

use core::f32::consts::{LN_2, LOG2_E};

use warpweld_simt::math::{
    approximate_reciprocal, clamp_or_nan, fma, magnitude, min_magnitude, min_or_nan, mul, negated,
    saturating_fma,
};

/// The largest magnitude that [`exp`] takes. Its results then run from 0 to nearly 2^127.
const EXP_RANGE: f32 = 88.0;

/// A polynomial whose coefficients start with the constant term.
#[cfg_attr(gpu, inline(always))]
pub(super) fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for i in 1..N {
        sum = fma(sum, x, coefficients[N - 1 - i]);
    }
    sum
}

/// 1 if `x` is positive, and otherwise 0. It takes one instruction.
#[cfg_attr(gpu, inline(always))]
pub(super) fn step(x: f32) -> f32 {
    saturating_fma(x, f32::INFINITY, 0.0)
}

/// Two factors of `e^x`: a number near 1, and a power of two. That power is 0 in place of 2^-127.
#[cfg_attr(gpu, inline(always))]
fn exp(x: f32) -> [f32; 2] {
    /// Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    const ANCHOR: f32 = ((3 << 22) + 127) as f32;
    /// The minimax polynomial of `e^r` for `|r| <= ln(2) / 2`, whose relative error is 9.2e-8.
    const EXP: [f32; 6] = [1.0, 0.9999997, 0.49999148, 0.16667637, 0.041898116, 0.008290291];
    let anchored = fma(x, LOG2_E, ANCHOR);
    let rest = fma(anchored - ANCHOR, -LN_2, x);
    [polynomial(rest, EXP), f32::from_bits(anchored.to_bits() << 23)]
}

/// Corrects a guess at `1 / x` by one step of Newton's method. Any guess within one unit in the last place
/// gives the correctly rounded result, unless the significand of `x` is all ones.
#[cfg_attr(gpu, inline(always))]
fn corrected(x: f32, guess: f32) -> f32 {
    fma(fma(negated(x), guess, 1.0), guess, guess)
}

/// `1 / x` for a finite `x >= 1`, without the last bit of `x`. Above 2^126 it is 0. A division would take
/// twice the instructions, and a branch.
#[cfg_attr(gpu, inline(always))]
fn reciprocal(x: f32) -> f32 {
    let even = f32::from_bits(x.to_bits() & !1);
    corrected(even, approximate_reciprocal(even))
}

/// `1 / (1 + e^x)`.
#[cfg_attr(gpu, inline(always))]
fn logistic(x: f32) -> f32 {
    let [near_one, power] = exp(clamp_or_nan(x, EXP_RANGE));
    reciprocal(fma(near_one, power, 1.0))
}

/// `1 / (1 + e^-x)`. The bits of a NaN are left to the multiplication that a gate makes next.
#[cfg_attr(gpu, inline(always))]
pub fn sigmoid(x: f32) -> f32 {
    logistic(-x)
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn silu(x: f32) -> f32 {
    mul(x, sigmoid(x))
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2 u)`.
#[cfg_attr(gpu, inline(always))]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    /// `2 sqrt(2 / π)`.
    const SLOPE: f32 = 1.5957692;
    mul(x, logistic(x * fma(x * x, -SLOPE * 0.044715, -SLOPE)))
}

/// `x Φ(x)`, from the normal distribution's tail `Φ(-|x|)`.
#[cfg_attr(gpu, inline(always))]
pub(super) fn gelu_erf(x: f32) -> f32 {
    /// From here on, the Gaussian factor is 0.
    const END: f32 = 13.26;
    /// `Φ(-a) exp(a² / 2) / u` as a minimax polynomial of `u = 1 / (1 + 0.3 a)`.
    const TAIL: [f32; 8] = [
        0.119631805,
        0.12074987,
        0.09974742,
        0.12965935,
        -0.056649197,
        0.21040137,
        -0.15996204,
        0.036421437,
    ];
    let a = min_magnitude(x, END);
    // The polynomial would triple the error from the divisor's last bit, so a second step restores it.
    let divisor = fma(a, 0.3, 1.0);
    let u = corrected(divisor, reciprocal(divisor));
    let [near_one, power] = exp(-0.5 * a * a);
    mul(x, magnitude(fma(negated(polynomial(u, TAIL) * u * near_one), power, step(x))))
}

/// The SwiGLU of gpt-oss.
#[cfg_attr(gpu, inline(always))]
pub(super) fn clamped_swiglu(gate: f32, up: f32, alpha: f32, limit: f32) -> f32 {
    let (gate, up) = (min_or_nan(gate, limit), clamp_or_nan(up, limit));
    mul(up + 1.0, gate * logistic(gate * -alpha))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reciprocal_does_not_depend_on_the_guess() {
        for x in (1f32.to_bits()..2f32.to_bits()).step_by(2).map(f32::from_bits) {
            let (nearest, exact) = (1.0 / x, 1.0 / f64::from(x));
            for guess in [nearest.next_down(), nearest, nearest.next_up()] {
                if (f64::from(guess) - exact).abs() <= f64::from(nearest.next_up() - nearest) {
                    assert_eq!(corrected(x, guess), nearest, "of {x}");
                }
            }
        }
    }

    /// A guess may be flushed to 0 on one device and not on another only if it is next to 2^-126.
    #[test]
    fn no_divisor_is_next_to_where_guesses_are_flushed() {
        for x in (87f32.to_bits()..=EXP_RANGE.to_bits()).map(f32::from_bits) {
            let [near_one, power] = exp(x);
            let edge = (1.0 / f32::MIN_POSITIVE).to_bits();
            assert!(fma(near_one, power, 1.0).to_bits().abs_diff(edge) > 4, "of {x}");
        }
    }
}
