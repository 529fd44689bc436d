//! The operands of the recurrence, which the scan and the decode step share.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::settle;

use crate::batch::Divisor;
use crate::element::Half;
use crate::recurrent::math::softplus;
use crate::recurrent::sequences::Sequences;
use crate::recurrent::states::States;
use crate::recurrent::tensor::{HeadTensor, float_or_zero};

/// The operands, under the names that they have in the recurrence. `a`, `dt_bias` and `d` hold
/// `f32`. An operand that was not given is null.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct Layer {
    pub x: HeadTensor,
    pub dt: HeadTensor,
    pub b: HeadTensor,
    pub c: HeadTensor,
    pub z: HeadTensor,
    pub y: HeadTensor,
    pub a: DevPtr<u32>,
    pub dt_bias: DevPtr<u32>,
    pub d: DevPtr<u32>,
    pub sequences: Sequences,
    pub states: States,
    pub heads: u32,
    /// The head dimension P, a multiple of 8.
    pub channels: u32,
    /// The state size N, a multiple of 8.
    pub state_size: u32,
    pub heads_per_group: Divisor,
    /// Nonzero if `d` has a number for each channel, and zero if it has one for each head.
    pub d_per_channel: u32,
    /// Nonzero if `dt` goes through softplus.
    pub softplus: u32,
    pub dt_min: f32,
    pub dt_max: f32,
}

/// The two numbers of a head that turn `dt` into the step size `Δ` and the decay `exp(A Δ)`.
#[derive(Clone, Copy)]
pub(super) struct Discretization {
    a: f32,
    bias: f32,
}

impl Discretization {
    /// Returns `A Δ`, the natural logarithm of one token's decay.
    ///
    /// With `A` = -inf the head forgets its state at every token, even where `Δ` is 0. Softplus
    /// gives that 0 for any `dt` below about -87.
    #[cfg_attr(gpu, inline(always))]
    pub fn log_decay(self, delta: f32) -> f32 {
        // This hides no bad input: a `Δ` that is NaN or infinite still reaches the state, as the
        // factor of `x`.
        let product = self.a * delta;
        if product.is_nan() { self.a } else { product }
    }
}

impl Layer {
    /// Loads a head's `A` and bias.
    ///
    /// # Safety
    /// The operands are valid, and `head` is below `heads`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn discretization(&self, head: u32) -> Discretization {
        // SAFETY: each vector is null or has a number for every head.
        unsafe {
            Discretization {
                a: float_or_zero(self.a, head),
                bias: float_or_zero(self.dt_bias, head),
            }
        }
    }

    /// The step size `Δ` for these bits of `dt`. NaN stays NaN.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn delta<T: Half>(&self, discretization: Discretization, dt: u16) -> f32 {
        let biased = T::widen_one(dt) + discretization.bias;
        // Softplus is always computed, because two calls can overlap only if neither has a branch.
        let softened = settle(softplus(biased));
        let delta = if self.softplus != 0 { softened } else { biased };
        let delta = if delta < self.dt_min { self.dt_min } else { delta };
        if delta > self.dt_max { self.dt_max } else { delta }
    }

    /// Loads `D`, the factor of `x` in `y`, or returns 0 if there is none.
    ///
    /// # Safety
    /// The operands are valid, `head` is below `heads`, and `channel` is below `channels`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn skip(&self, head: u32, channel: u32) -> f32 {
        let index = if self.d_per_channel != 0 { head * self.channels + channel } else { head };
        // SAFETY: `d` is null, or has a number for every head or for every channel, as
        // `d_per_channel` says.
        unsafe { float_or_zero(self.d, index) }
    }
}
