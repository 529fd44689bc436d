//! The norms. Each is a kind of [`Steps::NORM`], and has an arm in the three methods of [`RowStats`]: a pack's
//! term of a sum over the row, what follows from the total, and a pack of `y`.
//!
//! The order of the additions in a term is part of the result. [`Reducer`](crate::fused::Reducer) fixes the
//! order from there on.
//!
//! RMSNorm takes one sum. LayerNorm takes two, of the elements and of their squares, and the variance is the
//! mean square less the mean's square. If that difference would cancel, both sums are taken once more, of the
//! deviations from that mean. That makes a constant row exact, and costs an ordinary row nothing.

use core::array::from_fn;

use bytemuck::Zeroable;
use warpweld_simt::math::{fma, reciprocal_of_normal, sqrt};

use super::params::Epilogue;
use super::steps::{StepSet, Steps};
use crate::element::{Element, Floats, add};
use crate::matrix::PackCoord;

/// The kinds of norm. A norm with none of these is RMSNorm.
impl Steps {
    /// LayerNorm.
    pub const LAYER_NORM: Self = Self::norm_kind(0);
}

/// LayerNorm refines a mean whose square is more than this part of the mean square.
const LARGE_MEAN: f32 = 0.25;
/// The most sums that LayerNorm takes.
const MAX_SUMS: u32 = 4;

/// What a norm knows of a row so far.
#[derive(Clone, Copy)]
pub(crate) struct RowStats {
    /// The reciprocal of the root mean square, or of the standard deviation.
    pub(super) inverse: f32,
    /// What LayerNorm subtracts from each element first. It is 0 unless the mean is large.
    centre: f32,
    /// The mean, less `centre`.
    remainder: f32,
    /// The number of sums that LayerNorm has taken, or [`MAX_SUMS`] if it needs no more.
    sums: u32,
}

impl RowStats {
    /// The statistics of a row of which nothing has been summed yet.
    #[cfg_attr(gpu, inline(always))]
    pub fn new() -> Self {
        Self { inverse: 1.0, centre: 0.0, remainder: 0.0, sums: 0 }
    }

    /// A pack's term of the row's next sum. It is 0 for a pack that does not exist.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn term<E: StepSet>(&self, epilogue: &Epilogue, at: PackCoord, z: Floats) -> f32 {
        if epilogue.has::<E>(Steps::LAYER_NORM) {
            self.layer_term(at, z)
        } else {
            sum_of_squares(z)
        }
    }

    /// Whether the norm certainly takes a second sum, whose terms are [`sum_of_squares`] of `z`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn sums_squares_second<E: StepSet>(epilogue: &Epilogue) -> bool {
        epilogue.has::<E>(Steps::LAYER_NORM)
    }

    /// Takes in the total of a row's terms, and returns whether the norm needs another sum.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn update<E: StepSet>(&mut self, epilogue: &Epilogue, total: f32) -> bool {
        let Epilogue { hidden, inverse_hidden, eps, .. } = *epilogue;
        if epilogue.has::<E>(Steps::LAYER_NORM) {
            return self.update_layer(total, inverse_hidden, eps);
        }
        self.inverse = inverse_root(total / hidden + eps);
        false
    }

    /// Computes a pack of `y`. `beta` loads the bias, or gives zeros if there is none.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn normalise<T: Element, E: StepSet>(
        &self,
        epilogue: &Epilogue,
        at: PackCoord,
        [z, gamma]: [Floats; 2],
        beta: impl Fn() -> Floats,
    ) -> T::Pack {
        if epilogue.has::<E>(Steps::LAYER_NORM) {
            let (z, beta) = (self.standardise(z), beta());
            let y = T::round(at.zero_past_end(from_fn(|i| fma(z[i], gamma[i], beta[i]))));
            return if at.exists { y } else { Zeroable::zeroed() };
        }
        let mut y: Floats = from_fn(|i| z[i] * self.inverse * gamma[i]);
        if epilogue.has::<E>(Steps::BETA) {
            y = add(y, beta());
        }
        T::round(y)
    }
}

/// LayerNorm.
impl RowStats {
    /// A pack's term of the next sum.
    #[cfg_attr(gpu, inline(always))]
    fn layer_term(&self, at: PackCoord, z: Floats) -> f32 {
        let is_first = self.sums < 2;
        let d = if is_first { z } else { at.zero_past_end(from_fn(|i| z[i] - self.centre)) };
        let term = if self.sums.is_multiple_of(2) {
            (d[0] + d[2] + d[4] + d[6]) + (d[1] + d[3] + d[5] + d[7])
        } else {
            sum_of_squares(d)
        };
        if is_first | at.exists { term } else { 0.0 }
    }

    /// Takes in the total of [`Self::layer_term`], and returns whether another sum is needed. Once it has
    /// returned false, it changes nothing.
    #[cfg_attr(gpu, inline(always))]
    fn update_layer(&mut self, total: f32, inverse_hidden: f32, eps: f32) -> bool {
        if self.sums == MAX_SUMS {
            return false;
        }
        let (average, is_first) = (total * inverse_hidden, self.sums < 2);
        self.sums += 1;
        if !self.sums.is_multiple_of(2) {
            let centre = if is_first { 0.0 } else { self.centre + average };
            self.remainder = if is_first { average } else { average - (centre - self.centre) };
            self.centre = centre;
            return true;
        }
        let square = self.remainder * self.remainder;
        // The deviations may have finite squares where the elements do not.
        let is_small = (square <= LARGE_MEAN * average) & (average <= f32::MAX);
        if is_first & !is_small {
            self.centre = self.remainder;
            return true;
        }
        // If every element equals the centre, a remainder is only a rounding error.
        if !is_first & (total == 0.0) {
            self.remainder = 0.0;
        }
        // No element is nearer to the true mean than a refined centre is, so this cancels one bit at most.
        self.inverse = inverse_root(average - self.remainder * self.remainder + eps);
        self.sums = MAX_SUMS;
        false
    }

    /// Computes `(z - mean) / sqrt(variance + eps)`.
    #[cfg_attr(gpu, inline(always))]
    fn standardise(&self, z: Floats) -> Floats {
        let shift = -self.remainder * self.inverse;
        from_fn(|i| fma(z[i] - self.centre, self.inverse, shift))
    }
}

/// A pack's term of a sum of squares.
#[cfg_attr(gpu, inline(always))]
pub(super) fn sum_of_squares(z: Floats) -> f32 {
    let chain = |i: usize| {
        fma(z[i + 6], z[i + 6], fma(z[i + 4], z[i + 4], fma(z[i + 2], z[i + 2], z[i] * z[i])))
    };
    chain(0) + chain(1)
}

/// `1 / sqrt(mean_square)`, or NaN unless `mean_square` is a normal `f32`.
///
/// After an overflow the factor would be 0, and squares that underflow have lost their precision. Summing
/// such a row again under a scale would take registers that the fused kernels cannot spare.
#[cfg_attr(gpu, inline(always))]
pub(super) fn inverse_root(mean_square: f32) -> f32 {
    let is_normal =
        (f32::MIN_POSITIVE.to_bits()..=f32::MAX.to_bits()).contains(&mean_square.to_bits());
    let inverse = reciprocal_of_normal(sqrt(mean_square));
    if is_normal { inverse } else { f32::NAN }
}
