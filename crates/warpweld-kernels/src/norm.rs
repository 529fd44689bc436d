//! The epilogue: residual and RMSNorm, each optional.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::math::{fma, sqrt};

use crate::element::{Element, Floats, add};
use crate::matrix::{Matrix, PackCoord};

/// `z = s + residual`, then `y = z / rms(z) * gamma + beta`. A step whose operand is missing passes
/// its input on.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Epilogue {
    /// Added to the source.
    pub residual: Matrix,
    /// Receives `z`. It may be `residual`.
    pub residual_out: Matrix,
    /// The weight, which turns the norm on.
    pub gamma: Matrix,
    /// The bias.
    pub beta: Matrix,
    /// Added to the mean square.
    pub eps: f32,
    /// The row length, as the divisor of that mean.
    pub hidden: f32,
}

impl Epilogue {
    /// Whether rows are normalised.
    #[cfg_attr(gpu, inline(always))]
    pub fn normalises(&self) -> bool {
        self.gamma.is_given()
    }

    /// Makes `z`. With no residual it keeps the bits of `s`.
    #[cfg_attr(gpu, inline(always))]
    pub fn add_residual<T: Element>(&self, s: T::Pack, residual: T::Pack) -> T::Pack {
        if self.residual.is_given() { T::round(add(T::widen(s), T::widen(residual))) } else { s }
    }

    /// The factor that normalises a row, from the sum of its squares.
    ///
    /// It is NaN unless the mean is a normal `f32`: after an overflow it would be 0, and squares that
    /// underflow have lost their precision. Summing such a row again under a scale would take registers
    /// that the fused kernels cannot spare.
    #[cfg_attr(gpu, inline(always))]
    pub fn inverse_rms(&self, squares: f32) -> f32 {
        let mean = squares / self.hidden + self.eps;
        let is_normal =
            (f32::MIN_POSITIVE.to_bits()..=f32::MAX.to_bits()).contains(&mean.to_bits());
        let inverse = 1.0 / sqrt(mean);
        if is_normal { inverse } else { f32::NAN }
    }

    /// Makes `y`.
    ///
    /// # Safety
    /// `beta`, if given, has this slot.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn normalise<T: Element>(
        &self,
        at: PackCoord,
        z: T::Pack,
        inverse_rms: f32,
        gamma: T::Pack,
    ) -> T::Pack {
        let (z, gamma) = (T::widen(z), T::widen(gamma));
        let mut y: Floats = from_fn(|i| z[i] * inverse_rms * gamma[i]);
        if self.beta.is_given() {
            // SAFETY: the caller's duty.
            y = add(y, T::widen(unsafe { self.beta.load::<T>(at) }));
        }
        T::round(y)
    }
}

/// What the host asks of an epilogue, so that it keeps no list of the operands itself.
impl Epilogue {
    /// Whether the epilogue passes its input on unchanged, and stores nothing.
    #[inline]
    pub fn is_identity(&self) -> bool {
        !(self.residual.is_given() || self.residual_out.is_given() || self.normalises())
    }

    /// The matrices that the epilogue reads. Each has the shape of the input, or was not given.
    #[inline]
    pub fn inputs(&self) -> [Matrix; 1] {
        [self.residual]
    }

    /// The same epilogue with no outputs.
    #[inline]
    pub fn without_outputs(self) -> Self {
        Self { residual_out: Matrix::zeroed(), ..self }
    }

    /// The same epilogue on the part of the input that starts `rows` rows down and `bytes` bytes along.
    #[inline]
    pub fn shifted(self, rows: u32, bytes: usize) -> Self {
        let [residual, residual_out] =
            [self.residual, self.residual_out].map(|matrix| matrix.shifted(rows, bytes));
        Self { residual, residual_out, ..self }
    }

    /// The options that ranks must agree on when each computes `y` for some rows on behalf of all.
    #[inline]
    pub fn signature(&self) -> [u64; 4] {
        let [adds, normalises, biases] =
            [self.residual.is_given(), self.normalises(), self.beta.is_given()].map(u64::from);
        [adds, normalises, self.eps.to_bits().into(), biases]
    }
}

/// A pack's share of the sum of squares. `row::reduce` fixes the order from here on.
#[cfg_attr(gpu, inline(always))]
pub fn sum_of_squares<T: Element>(z: T::Pack) -> f32 {
    let z = T::widen(z);
    let chain = |i: usize| {
        fma(z[i + 6], z[i + 6], fma(z[i + 4], z[i + 4], fma(z[i + 2], z[i + 2], z[i] * z[i])))
    };
    chain(0) + chain(1)
}
