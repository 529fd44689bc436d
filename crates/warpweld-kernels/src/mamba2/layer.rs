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

/// The operands, under the names that they have in the recurrence. Vectors hold `f32`.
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
    /// In a head: P, a multiple of 8.
    pub channels: u32,
    /// N, a multiple of 8.
    pub state_size: u32,
    pub heads_per_group: Divisor,
    /// Nonzero if `d` has a number for each channel, and not just for each head.
    pub d_per_channel: u32,
    pub softplus: u32,
    pub dt_min: f32,
    pub dt_max: f32,
}

/// What turns a head's `dt` into its step and its decay.
#[derive(Clone, Copy)]
pub(super) struct Discretization {
    a: f32,
    bias: f32,
}

impl Discretization {
    /// The natural logarithm of a step's decay. With `A` = -inf the head forgets at every token, even
    /// one whose step is 0: softplus gives that for any `dt` below about -87.
    #[cfg_attr(gpu, inline(always))]
    pub fn log_decay(self, delta: f32) -> f32 {
        // A step that is NaN or infinite still reaches the state, as the factor of `x`.
        let product = self.a * delta;
        if product.is_nan() { self.a } else { product }
    }
}

impl Layer {
    /// # Safety
    /// The head exists.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn discretization(&self, head: u32) -> Discretization {
        // SAFETY: the caller's duty.
        unsafe {
            Discretization {
                a: float_or_zero(self.a, head),
                bias: float_or_zero(self.dt_bias, head),
            }
        }
    }

    /// The step for these bits of `dt`. NaN stays NaN.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn delta<T: Half>(&self, discretization: Discretization, dt: u16) -> f32 {
        let biased = T::widen_one(dt) + discretization.bias;
        // Two steps overlap only if neither has a branch.
        let softened = settle(softplus(biased));
        let delta = if self.softplus != 0 { softened } else { biased };
        let delta = if delta < self.dt_min { self.dt_min } else { delta };
        if delta > self.dt_max { self.dt_max } else { delta }
    }

    /// The factor of `x` in `y`.
    ///
    /// # Safety
    /// The channel exists.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn skip(&self, head: u32, channel: u32) -> f32 {
        let index = if self.d_per_channel != 0 { head * self.channels + channel } else { head };
        // SAFETY: the caller's duty.
        unsafe { float_or_zero(self.d, index) }
    }
}
