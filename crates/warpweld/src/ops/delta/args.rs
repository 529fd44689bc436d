//! The arguments of the gated delta rule, with no type parameters.

use crate::ops::recurrent::args::{
    ScanMode, SequenceArgs, SequenceBounds, StateArgs, StateScaleArgs,
};
use crate::ops::recurrent::fields::recurrent_args;
use crate::tensor::{TensorMut, TensorRef};

/// The order of the last two axes of the delta rule's states. Where K equals V, the shape could not reveal it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateLayout {
    /// `[slots, Hv, K, V]`, as FLA and transformers keep them.
    KByV,
    /// `[slots, Hv, V, K]`, as vLLM keeps them.
    VByK,
}

recurrent_args! {
    /// A prefill or a decode step of the gated delta rule. This is the untyped form of
    /// [`DeltaRule`](crate::DeltaRule), which has the recurrence.
    ///
    /// `v` is `f16`, `bf16` or `f32`, and `q`, `k` and `o` have its type. `g`, `beta`, `a_log` and `dt_bias` may
    /// each have any of those types. K and V are multiples of 8, and K is at most 256.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (ones, zero) = (device.upload(&[bf16::ONE; 8])?, device.upload(&[0.0f32])?);
    /// let (mut o, mut state) = (device.zeros::<bf16>(8)?, device.zeros::<f32>(64)?);
    /// let (x, gate) = (ones.tensor(DType::Bf16, &[1, 1, 8])?, zero.tensor(DType::F32, &[1, 1])?);
    /// let mut args = untyped::DeltaRuleArgs::step(x, x, x, gate, gate, o.tensor_mut(DType::Bf16, &[1, 1, 8])?);
    /// args.beta_sigmoid = true;
    /// args.states.last_states = Some(state.tensor_mut(DType::F32, &[1, 1, 8, 8])?);
    /// args.layout = Some(StateLayout::KByV);
    /// args.launch(&device, &stream)?;
    /// assert!(state.read(&stream)?.iter().all(|it| (it - 0.5).abs() < 1e-6));
    /// # Ok::<(), Error>(())
    /// ```
    pub struct DeltaRuleArgs<'a>;
    step: step;

    required {
        /// The queries, `[tokens, Hk, K]`.
        q: TensorRef<'a>,
        /// The keys, `[tokens, Hk, K]`.
        k: TensorRef<'a>,
        /// The values, `[tokens, Hv, V]`.
        v: TensorRef<'a>,
        /// The logarithm of the decay, `[tokens, Hv]`. With `a_log`, this is the model's `a` instead.
        g: TensorRef<'a>,
        /// The strength of the update, `[tokens, Hv]`. With `beta_sigmoid`, this is the model's `b` instead.
        beta: TensorRef<'a>,
        /// The output, `[tokens, Hv, V]`.
        o: TensorMut<'a>,
    }

    optional {
        /// `[Hv]`. If it is given, the logarithm of the decay is `-exp(a_log) softplus(g + dt_bias)`.
        pub a_log: Option<TensorRef<'a>> = None,
        /// The bias of `g`, `[Hv]`. It needs `a_log`.
        pub dt_bias: Option<TensorRef<'a>> = None,
        /// Whether `beta` goes through a sigmoid. The default is `false`.
        pub beta_sigmoid: bool = false,
        /// The factor of `beta`, after its sigmoid. The default is 1.
        pub beta_scale: f32 = 1.0,
        /// Whether `q` and `k` are divided by their L2 norms. The default is `false`.
        pub l2_norm: bool = false,
        /// The factor of the output. The default is `1 / sqrt(K)`.
        pub scale: Option<f32> = None,
        /// The layout of all the states. A call that has states must give it. Their scales are `[slots, Hv, V]` in both.
        pub layout: Option<StateLayout> = None,
        /// Whether a builder was given states in both layouts.
        pub(crate) mixes_layouts: bool = false,
    }
}
