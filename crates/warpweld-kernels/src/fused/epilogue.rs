//! The third part of a fused kernel: the residual and the norm, each of which is optional.
//!
//! This is the only kernel file that knows the epilogue's steps. The schedules call its phases, in this
//! order, and treat the types that pass between them as opaque:
//!
//! | Phase | For | If | Gives |
//! |---|---|---|---|
//! | [`load_inputs`](Epilogue::load_inputs) | a pack | | [`Inputs`] |
//! | [`compute_z`](Epilogue::compute_z) | a pack | | `z` |
//! | [`stats_term`](Epilogue::stats_term) | a pack | there is a norm | a term of a sum over the row |
//! | [`update_stats`](Epilogue::update_stats) | a row | there is a norm | [`RowStats`], or a request for another sum |
//! | [`load_weights`](Epilogue::load_weights), [`normalise`](Epilogue::normalise) | a pack | there is a norm | the normalised pack |
//! | [`compute_y`](Epilogue::compute_y) | a pack | | `y` |
//!
//! [`store_z`](Epilogue::store_z) may come at any time after `compute_z`. In `z` and in `y`, elements past
//! the row's end must stay zero, because the sums and the quantizer's maxima take them in.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::math::{fma, sqrt};

use crate::element::{Element, Floats, add};
use crate::matrix::{Matrix, PackCoord};

/// Computes `z = s + residual`, and then `y = z / rms(z) * gamma + beta`. A step whose operand is missing
/// passes its input on.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Epilogue {
    /// The matrix that is added to `s`.
    pub residual: Matrix,
    /// The matrix that receives `z`. It may be `residual`.
    pub residual_out: Matrix,
    /// The norm's weights. Giving them turns the norm on.
    pub gamma: Matrix,
    /// The bias that is added after the norm.
    pub beta: Matrix,
    /// The number that is added to the mean square.
    pub eps: f32,
    /// The length of a row, as the divisor of that mean.
    pub hidden: f32,
}

/// The operands that a pack of `z` needs beside `s`.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(super) struct Inputs<T: Element> {
    residual: T::Pack,
}

/// The operands that a pack of `y` needs beside `z`, as far as they are worth loading early.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(super) struct Weights<T: Element> {
    gamma: T::Pack,
}

/// What the norm knows of a row so far.
#[derive(Clone, Copy)]
pub(super) struct RowStats {
    inverse_rms: f32,
}

impl RowStats {
    /// The statistics of a row of which nothing has been summed yet.
    #[cfg_attr(gpu, inline(always))]
    pub fn new() -> Self {
        Self { inverse_rms: 1.0 }
    }
}

/// The phases.
impl Epilogue {
    /// Whether rows are normalised, which takes sums over each row.
    #[cfg_attr(gpu, inline(always))]
    pub fn normalises(&self) -> bool {
        self.gamma.is_given()
    }

    /// Whether [`Self::prefetch`] has anything to do.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn has_inputs(&self) -> bool {
        self.residual.is_given()
    }

    /// Asks the L2 cache for what [`Self::load_inputs`] will load.
    ///
    /// # Safety
    /// [`Self::has_inputs`] is true, and the pack exists.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn prefetch<T: Element>(&self, at: PackCoord) {
        // SAFETY: the residual is given, and has every pack that exists.
        unsafe { self.residual.address::<T>(at).cast::<u16>().prefetch() }
    }

    /// Issues the loads for [`Self::compute_z`].
    ///
    /// # Safety
    /// The previous kernel has finished, and every operand that is given has this pack if it exists.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load_inputs<T: Element>(&self, at: PackCoord) -> Inputs<T> {
        // SAFETY: the residual is one of those operands.
        Inputs { residual: unsafe { self.residual.load_if_given::<T>(at) } }
    }

    /// Computes a pack of `z`. With no residual, it keeps the bits of `s`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn compute_z<T: Element>(&self, s: T::Pack, inputs: Inputs<T>) -> T::Pack {
        if self.residual.is_given() {
            T::round(add(T::widen(s), T::widen(inputs.residual)))
        } else {
            s
        }
    }

    /// Stores a pack of `z`, if the call asks for that.
    ///
    /// # Safety
    /// The pack exists and is this thread's, and the thread will not load its inputs again.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn store_z<T: Element>(&self, at: PackCoord, z: T::Pack) {
        // SAFETY: `residual_out` has every pack that exists, and no other thread touches this one.
        unsafe { self.residual_out.store_if_given::<T>(at, z) }
    }

    /// A pack's term of the row's next sum. RMSNorm needs one sum, that of the squares.
    ///
    /// The order of these additions is part of the result. [`Reducer`](super::Reducer) fixes the order
    /// from here on.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn stats_term<T: Element>(&self, _: &RowStats, _: PackCoord, z: T::Pack) -> f32 {
        let z = T::widen(z);
        let chain = |i: usize| {
            fma(z[i + 6], z[i + 6], fma(z[i + 4], z[i + 4], fma(z[i + 2], z[i + 2], z[i] * z[i])))
        };
        chain(0) + chain(1)
    }

    /// Takes in the total of a row's terms. Returns whether the norm needs another sum over the row.
    ///
    /// The row becomes NaN unless its mean square is a normal `f32`. After an overflow the factor would be
    /// 0, and squares that underflow have lost their precision. Summing such a row again under a scale
    /// would take registers that the fused kernels cannot spare.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn update_stats(&self, stats: &mut RowStats, total: f32) -> bool {
        let mean = total / self.hidden + self.eps;
        let is_normal =
            (f32::MIN_POSITIVE.to_bits()..=f32::MAX.to_bits()).contains(&mean.to_bits());
        let inverse = 1.0 / sqrt(mean);
        stats.inverse_rms = if is_normal { inverse } else { f32::NAN };
        false
    }

    /// Issues the loads for [`Self::normalise`].
    ///
    /// # Safety
    /// The previous kernel has finished, and every operand that is given has this pack.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load_weights<T: Element>(&self, at: PackCoord) -> Weights<T> {
        // SAFETY: `gamma` is one of those operands.
        Weights { gamma: unsafe { self.gamma.load_if_given::<T>(at) } }
    }

    /// Normalises a pack of `z`, once the row's statistics are complete.
    ///
    /// # Safety
    /// The previous kernel has finished, and every operand that is given has this pack.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn normalise<T: Element>(
        &self,
        at: PackCoord,
        z: T::Pack,
        stats: &RowStats,
        weights: Weights<T>,
    ) -> T::Pack {
        let (z, gamma) = (T::widen(z), T::widen(weights.gamma));
        let mut y: Floats = from_fn(|i| z[i] * stats.inverse_rms * gamma[i]);
        if self.beta.is_given() {
            // SAFETY: `beta` is given, so it has this pack.
            y = add(y, T::widen(unsafe { self.beta.load::<T>(at) }));
        }
        T::round(y)
    }

    /// Computes a pack of `y` from the normalised pack, or from `z` if there is no norm. An elementwise
    /// step after the norm, such as an activation, belongs here. It must keep NaN, which marks a failed call.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn compute_y<T: Element>(&self, _: PackCoord, normalised: T::Pack) -> T::Pack {
        normalised
    }
}

/// The methods for the host, which thereby needs no list of the operands.
impl Epilogue {
    /// Whether the epilogue passes its input on unchanged, and stores nothing. The host may then choose a
    /// kernel that has no epilogue, so this must cover every step.
    #[inline]
    pub(super) fn is_identity(&self) -> bool {
        // Every field is named, so that a new step does not compile until it has been considered here.
        let Self { residual, residual_out, gamma: _, beta: _, eps: _, hidden: _ } = self;
        !(residual.is_given() || residual_out.is_given() || self.normalises())
    }

    /// The matrices that the epilogue reads. Each has the shape of the input, or was not given.
    #[inline]
    pub fn inputs(&self) -> [Matrix; 1] {
        [self.residual]
    }

    /// The same epilogue with no outputs.
    #[inline]
    pub(super) fn without_outputs(self) -> Self {
        Self { residual_out: Matrix::zeroed(), ..self }
    }

    /// The same epilogue on the part of the input that starts `rows` rows down and `bytes` bytes along.
    #[inline]
    pub(super) fn shifted(self, rows: u32, bytes: usize) -> Self {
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
