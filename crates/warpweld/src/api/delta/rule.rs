//! The builder of the delta rule's prefill and decode step, and what prepares for them.

use std::marker::PhantomData;

use super::layouts::ConfirmedLayout;
use crate::api::recurrent::{Sequences, StateElement, state_methods};
use crate::device::{Device, StreamRef};
use crate::dtype::{DecodeScale, Element};
use crate::error::Result;
use crate::ops::delta::args::DeltaRuleArgs;
use crate::ops::delta::prepare::prepare_delta_rule;
use crate::ops::delta::scratch::max_scratch_bytes;
use crate::tensor::{View, ViewMut};

/// A prefill or a decode step of the gated delta rule that is being described. Nothing happens before
/// [`launch`](Self::launch).
///
/// The call computes this for each sequence and value head, token by token. `q` and `k` are those of the key
/// head `h / (Hv / Hk)`, and `S` is `[K, V]`.
///
/// ```text
/// S = exp(g) S
/// S = S + k (beta (v - Sᵀ k))ᵀ
/// o = scale Sᵀ q
/// ```
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct DeltaRule<'a, T> {
    device: &'a Device,
    args: DeltaRuleArgs<'a>,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing the gated delta rule on whole prompts (prefill). By default the tokens are one
    /// sequence, which starts from zeros.
    ///
    /// `q` and `k` are `[tokens, Hk, K]`, `v` and `o` are `[tokens, Hv, V]`, and `g` and `beta` are
    /// `[tokens, Hv]`. K and V are multiples of 8, and K is at most 256. `g` is the logarithm of the decay.
    /// With [`a_log`](DeltaRule::a_log) and [`beta_sigmoid`](DeltaRule::beta_sigmoid), the call makes both
    /// gates from a model's `a` and `b`.
    ///
    /// The call needs [`scratch`](DeltaRule::scratch). Activations of `f32` need none and keep the precision
    /// of `f32`, but they run token by token, which is far slower.
    #[doc(alias("chunk_gated_delta_rule", "gdn"))]
    #[inline]
    pub fn delta_rule<'a, T: Element, G: Element, B: Element>(
        &'a self,
        q: View<'a, T, 3>,
        k: View<'a, T, 3>,
        v: View<'a, T, 3>,
        g: View<'a, G, 2>,
        beta: View<'a, B, 2>,
        o: ViewMut<'a, T, 3>,
    ) -> DeltaRule<'a, T> {
        let args =
            DeltaRuleArgs::new(q.into(), k.into(), v.into(), g.into(), beta.into(), o.into());
        DeltaRule { device: self, args, element: PhantomData }
    }

    /// Starts describing the same recurrence as [`Self::delta_rule`], for sequences of one token or a few.
    ///
    /// The kernel runs token by token in `f32`. By default each token is a sequence of its own.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (x, gates) = (device.upload(&[bf16::ONE; 8])?, device.upload(&[0.0f32, 0.125])?);
    /// let (x, (g, beta)) = (x.view([1, 1, 8])?, gates.view([1, 2])?.split_at(1, 1)?);
    /// let (mut o, mut pool) = (device.zeros::<bf16>(8)?, device.upload(&[5.0f32; 64])?);
    /// device
    ///     .delta_rule_step(x, x, x, g, beta, o.view_mut([1, 1, 8])?)
    ///     .scale(1.0)
    ///     .state_pool(VByK(pool.view_mut([1, 1, 8, 8])?))
    ///     .launch(&stream)?;
    /// // The update has replaced what the state held for this key.
    /// assert_eq!(o.read(&stream)?, [bf16::ONE; 8]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("fused_recurrent_gated_delta_rule", "fused_sigmoid_gating_delta_rule_update"))]
    #[inline]
    pub fn delta_rule_step<'a, T: Element, G: Element, B: Element>(
        &'a self,
        q: View<'a, T, 3>,
        k: View<'a, T, 3>,
        v: View<'a, T, 3>,
        g: View<'a, G, 2>,
        beta: View<'a, B, 2>,
        o: ViewMut<'a, T, 3>,
    ) -> DeltaRule<'a, T> {
        let args =
            DeltaRuleArgs::step(q.into(), k.into(), v.into(), g.into(), beta.into(), o.into());
        DeltaRule { device: self, args, element: PhantomData }
    }

    /// The size of a [scratch](DeltaRule::scratch) buffer that suffices for any prefill of up to this many
    /// sequences, and this many tokens in all. `sizes` is `[Hv, K, V]`, whatever the states' layout.
    #[doc(alias = "workspace")]
    pub fn delta_rule_scratch_bytes(
        &self,
        sequences: usize,
        tokens: usize,
        sizes: [usize; 3],
    ) -> Result<usize> {
        max_scratch_bytes(sequences, tokens, sizes)
    }

    /// Loads the kernels of the delta rule, the convolution and the gated norm, for activations of `T`.
    /// `key_size` is the model's K: the last axis of `q` and `k`.
    ///
    /// Call this before capturing a CUDA graph, for the reasons that [`Self::prepare_mamba2`] gives.
    pub fn prepare_delta_rule<T: Element>(&self, key_size: usize) -> Result<()> {
        prepare_delta_rule(self, T::DTYPE, key_size)
    }
}

/// Notes the layout of some states, and returns their view.
#[inline]
fn note_layout<V>(args: &mut DeltaRuleArgs<'_>, states: impl ConfirmedLayout<V>) -> V {
    let (layout, view) = states.into_parts();
    args.mixes_layouts |= args.layout.replace(layout).is_some_and(|earlier| earlier != layout);
    view
}

impl<'a, T: Element> DeltaRule<'a, T> {
    /// Makes the logarithm of the decay `-exp(a_log) softplus(g + dt_bias)`, so `g` is the model's `a`.
    /// `a_log` has one number for each value head.
    #[doc(alias("A_log", "use_gate_in_kernel"))]
    #[inline]
    pub fn a_log<W: Element>(mut self, a_log: View<'a, W, 1>) -> Self {
        self.args.a_log = Some(a_log.into());
        self
    }

    /// Adds one number for each value head to `g`. It needs [`a_log`](Self::a_log).
    #[inline]
    pub fn dt_bias<W: Element>(mut self, bias: View<'a, W, 1>) -> Self {
        self.args.dt_bias = Some(bias.into());
        self
    }

    /// Whether `beta` goes through a sigmoid, so that it is the model's `b`. By default it does not.
    #[inline]
    pub fn beta_sigmoid(mut self, sigmoid: bool) -> Self {
        self.args.beta_sigmoid = sigmoid;
        self
    }

    /// Multiplies `beta`, after its sigmoid. The default is 1, and OLMo Hybrid has 2.
    #[doc(alias = "allow_neg_eigval")]
    #[inline]
    pub fn beta_scale(mut self, scale: f32) -> Self {
        self.args.beta_scale = scale;
        self
    }

    /// Whether each head of `q` and of `k` is divided by `sqrt(sum(x²) + 1e-6)`. By default it is not.
    #[doc(alias = "use_qk_l2norm_in_kernel")]
    #[inline]
    pub fn l2_norm(mut self, normalises: bool) -> Self {
        self.args.l2_norm = normalises;
        self
    }

    /// Multiplies the output. The default is `1 / sqrt(K)`.
    #[inline]
    pub fn scale(mut self, scale: f32) -> Self {
        self.args.scale = Some(scale);
        self
    }

    state_methods! {
        shape: "`[slots, Hv, K, V]` in a [`KByV`](crate::KByV), or `[slots, Hv, V, K]` in a \
                [`VByK`](crate::VByK). All states of a call have one layout",
        scales: "`[slots, Hv, V]`. A row is a value channel in either layout, and K must be a multiple of 16.",
        ring: ["delta_rule_ring_bytes", "flush_delta_states"],
        read: impl ConfirmedLayout<View<'a, S, 4>>,
        written: impl ConfirmedLayout<ViewMut<'a, S, 4>>,
        unwrap: note_layout,
    }

    /// Gives a prefill its workspace, which has at least [`Device::delta_rule_scratch_bytes`], is aligned to
    /// 16 bytes, and need not be initialised. A decode step ignores it.
    #[doc(alias = "workspace")]
    #[inline]
    pub fn scratch(mut self, scratch: ViewMut<'a, u8, 1>) -> Self {
        self.args.scratch = Some(scratch.into());
        self
    }

    /// Checks the call and enqueues it.
    ///
    /// Once the device is [prepared](Device::prepare_delta_rule), this neither allocates nor waits. A refused
    /// call has touched no output. The kernel itself finds a bad entry in a [table](Sequences), and the next
    /// wait reports it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
