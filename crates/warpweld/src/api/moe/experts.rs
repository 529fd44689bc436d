//! The operands of the MoE finalize.

use std::marker::PhantomData;

use crate::dtype::Element;
use crate::ops::moe::args::{ExpertsArgs, SharedGate};
use crate::tensor::View;

/// The outputs of a MoE layer's experts, and how each token combines them. It is the input of
/// [`Device::moe_finalize`](crate::Device::moe_finalize) and of
/// [`Group::all_reduce_moe`](crate::Group::all_reduce_moe).
///
/// ```text
/// routed[t] = the sum over k of weights[t, k] * outputs[indices[t, k]]     in f32, in order of k
/// x[t]      = factor * routed[t] + gate[t] * shared[t]                     rounded once to T
/// ```
///
/// No output of the call may overlap these tensors, except that through raw views an output may be the very
/// same view as `shared`.
#[must_use]
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a, T> {
    pub(crate) args: ExpertsArgs<'a>,
    element: PhantomData<&'a T>,
}

impl<'a, T: Element> Experts<'a, T> {
    /// Takes `outputs` of `[rows, hidden]` in any order, and the row of each choice in `indices`, which is
    /// `[tokens, top_k]` with any strides.
    ///
    /// A choice whose index is -1 is passed over, whatever its weight. Any other index that is no row makes
    /// its token NaN, and every wait on the device then gives an error, until
    /// [`Device::clear_error`](crate::Device::clear_error).
    #[doc(alias("expanded_idx_to_permuted_idx", "src2dst", "moe_unpermute"))]
    #[inline]
    pub fn new(outputs: View<'a, T, 2>, indices: View<'a, i32, 2>) -> Self {
        Self { args: ExpertsArgs::new(outputs.into(), Some(indices.into())), element: PhantomData }
    }

    /// Takes `outputs` of `[tokens, top_k, hidden]`, which need no indices.
    #[doc(alias = "moe_sum")]
    #[inline]
    pub fn by_token(outputs: View<'a, T, 3>) -> Self {
        Self { args: ExpertsArgs::new(outputs.into(), None), element: PhantomData }
    }

    /// Gives the weight of each choice, as `[tokens, top_k]` with any strides. The default is 1.
    #[doc(alias("topk_weights", "expert_scale_factor"))]
    #[inline]
    pub fn weights<W: Element>(mut self, weights: View<'a, W, 2>) -> Self {
        self.args.weights = Some(weights.into());
        self
    }

    /// Multiplies the routed experts' sum by a finite factor.
    #[doc(alias = "routed_scaling_factor")]
    #[inline]
    pub fn factor(mut self, factor: f32) -> Self {
        self.args.factor = factor;
        self
    }

    /// Adds the shared expert's output, which is `[tokens, hidden]`.
    #[inline]
    pub fn shared(mut self, shared: View<'a, T, 2>) -> Self {
        self.args.shared = Some(shared.into());
        self
    }

    /// Multiplies each token's row of [`shared`](Self::shared) by its entry of `gate`.
    #[inline]
    pub fn shared_gate<G: Element>(mut self, gate: View<'a, G, 1>) -> Self {
        self.args.shared_gate = Some(SharedGate::Factors(gate.into()));
        self
    }

    /// Does what [`Self::shared_gate`] does, with the sigmoid of each entry of `logits`, as Qwen's models need.
    #[doc(alias = "shared_expert_gate")]
    #[inline]
    pub fn shared_gate_logits<G: Element>(mut self, logits: View<'a, G, 1>) -> Self {
        self.args.shared_gate = Some(SharedGate::Logits(logits.into()));
        self
    }
}
