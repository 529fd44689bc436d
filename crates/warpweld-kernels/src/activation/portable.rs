//! Formulas that use only additions, multiplications and integers, and so give the same bits anywhere.
//!
//! Each is within a few units in the last place of an `f32`. None subtracts nearly equal numbers, so the
//! negative tails keep their relative accuracy. The last [`mul`] gives every NaN the same bits.

use core::f32::consts::{LN_2, LOG2_E};

use warpweld_simt::math::{fma, magnitude, max_or_nan, min_magnitude, min_or_nan, mul, saturating_fma};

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

/// `1 / x` for `x >= 1`. Above 2^125 it falls short, and from 2^127 on it is 0. A division would take
/// more instructions, and a branch.
#[cfg_attr(gpu, inline(always))]
fn reciprocal(x: f32) -> f32 {
    // A float's bits are nearly its logarithm, so this guess is off by at most 5.1%.
    let guess = f32::from_bits(0x7EF3_11C7_i32.wrapping_sub(x.to_bits() as i32).max(0) as u32);
    // The first step cubes the relative error, and the second squares it.
    let error = fma(-x, guess, 1.0);
    let better = fma(fma(error, error, error), guess, guess);
    fma(fma(-x, better, 1.0), better, better)
}

/// `1 / (1 + e^x)`.
#[cfg_attr(gpu, inline(always))]
fn logistic(x: f32) -> f32 {
    let [near_one, power] = exp(max_or_nan(min_or_nan(x, EXP_RANGE), -EXP_RANGE));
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
    let u = reciprocal(fma(a, 0.3, 1.0));
    let [near_one, power] = exp(-0.5 * a * a);
    mul(x, magnitude(fma(-(polynomial(u, TAIL) * u * near_one), power, step(x))))
}

/// The SwiGLU of gpt-oss.
#[cfg_attr(gpu, inline(always))]
pub(super) fn clamped_swiglu(gate: f32, up: f32, alpha: f32, limit: f32) -> f32 {
    let (gate, up) = (min_or_nan(gate, limit), max_or_nan(min_or_nan(up, limit), -limit));
    mul(up + 1.0, gate * logistic(gate * -alpha))
}
