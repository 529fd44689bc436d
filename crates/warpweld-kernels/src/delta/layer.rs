//! The operands of the delta rule, and the gates and norms that the prefill and the decode step share.

use bytemuck::{Pod, Zeroable};

use crate::batch::Divisor;
use crate::recurrent::floats::{FloatType, FloatVector, Halves};
use crate::recurrent::math::{exp, inverse_sqrt, precise_softplus, sigmoid};
use crate::recurrent::sequences::Sequences;
use crate::recurrent::states::States;
use crate::recurrent::tensor::HeadTensor;

/// What the L2 norms add to a sum of squares.
const EPS: f32 = 1e-6;

/// The operands, under the names that they have in the recurrence. An operand that was not given is null.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct Layer {
    pub q: HeadTensor,
    pub k: HeadTensor,
    pub v: HeadTensor,
    /// The logarithm of the decay, or what it is made from if there is an `a_log`.
    pub g: HeadTensor,
    pub beta: HeadTensor,
    pub o: HeadTensor,
    pub a_log: FloatVector,
    pub dt_bias: FloatVector,
    pub sequences: Sequences,
    pub states: States,
    /// The number of value heads.
    pub heads: u32,
    /// K, a multiple of 8.
    pub key_size: u32,
    /// V, a multiple of 8.
    pub value_size: u32,
    /// The number of value heads that share a head of `q` and `k`.
    pub heads_per_key: Divisor,
    /// The type of `q`, `k`, `v` and `o`.
    pub activations: FloatType,
    pub g_type: FloatType,
    pub beta_type: FloatType,
    /// Nonzero if a head's state is `[K, V]`, and zero if it is `[V, K]`.
    pub k_by_v: u32,
    /// Nonzero if `q` and `k` are normalised.
    pub l2_norm: u32,
    /// Nonzero if `beta` goes through a sigmoid.
    pub beta_sigmoid: u32,
    /// The factor of `beta`, after its sigmoid.
    pub beta_scale: f32,
    /// The factor of the output.
    pub scale: f32,
}

/// One head's gates for one token.
#[derive(Clone, Copy)]
pub(super) struct Gates {
    /// The natural logarithm of the decay.
    pub log_decay: f32,
    pub beta: f32,
}

impl Layer {
    /// Starts to load the bits of a head's `a_log` and `dt_bias`.
    ///
    /// # Safety
    /// The operands are valid, and `head` is below `heads`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load_weights(&self, head: u32) -> [Halves; 2] {
        // SAFETY: each vector is null or has a number for every head.
        unsafe { [self.a_log.load_halves(head), self.dt_bias.load_halves(head)] }
    }

    /// Starts to load the bits of a token's `g` and `beta`.
    ///
    /// # Safety
    /// The operands are valid, and have the token and the head.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load_gates(&self, token: u32, head: u32) -> [Halves; 2] {
        let [g, beta] = [&self.g, &self.beta].map(|it| it.at(token, head, 0));
        // SAFETY: both operands have this element.
        unsafe { [self.g_type.load_halves(g), self.beta_type.load_halves(beta)] }
    }

    /// Makes the gates from what [`Self::load_weights`] and [`Self::load_gates`] have loaded.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn gates(&self, [a_log, dt_bias]: [Halves; 2], [g, beta]: [Halves; 2]) -> Gates {
        let (g, beta) = (self.g_type.widen_halves(g), self.beta_type.widen_halves(beta));
        let rate = exp(self.a_log.element.widen_halves(a_log));
        let step = precise_softplus(g + self.dt_bias.element.widen_halves(dt_bias));
        // A head of infinite rate forgets its state even where softplus gives 0. The sum keeps a NaN.
        let made = if rate == f32::INFINITY { rate + step } else { rate * step };
        Gates {
            log_decay: if self.a_log.base.is_null() { g } else { -made },
            beta: self.beta_scale * if self.beta_sigmoid != 0 { sigmoid(beta) } else { beta },
        }
    }

    /// The factor of a `q` or a `k` whose squares have this sum. A sum that has overflowed gives NaN,
    /// because a factor of 0 would pass for a result.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn inverse_norm(&self, squares: f32) -> f32 {
        let inverse = inverse_sqrt(squares + EPS);
        if self.l2_norm != 0 { inverse } else { 1.0 }
    }
}
