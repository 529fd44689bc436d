//! The arguments of the gated delta rule, with no type parameters.

use crate::ops::recurrent::args::{
    ScanMode, SequenceArgs, SequenceBounds, StateArgs, StateScaleArgs,
};
use crate::tensor::{TensorMut, TensorRef};

/// The order of the last two axes of the delta rule's states. Where K equals V, the shape could not reveal it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateLayout {
    /// `[slots, Hv, K, V]`, as FLA and transformers keep them.
    KByV,
    /// `[slots, Hv, V, K]`, as vLLM keeps them.
    VByK,
}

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
#[derive(Debug)]
#[non_exhaustive]
pub struct DeltaRuleArgs<'a> {
    /// Which kernel runs the recurrence.
    pub mode: ScanMode,
    /// The queries, `[tokens, Hk, K]`.
    pub q: TensorRef<'a>,
    /// The keys, `[tokens, Hk, K]`.
    pub k: TensorRef<'a>,
    /// The values, `[tokens, Hv, V]`.
    pub v: TensorRef<'a>,
    /// The logarithm of the decay, `[tokens, Hv]`. With `a_log`, this is the model's `a` instead.
    pub g: TensorRef<'a>,
    /// The strength of the update, `[tokens, Hv]`. With `beta_sigmoid`, this is the model's `b` instead.
    pub beta: TensorRef<'a>,
    /// The output, `[tokens, Hv, V]`.
    pub o: TensorMut<'a>,
    /// `[Hv]`. If it is given, the logarithm of the decay is `-exp(a_log) softplus(g + dt_bias)`.
    pub a_log: Option<TensorRef<'a>>,
    /// The bias of `g`, `[Hv]`. It needs `a_log`.
    pub dt_bias: Option<TensorRef<'a>>,
    /// Whether `beta` goes through a sigmoid. The default is `false`.
    pub beta_sigmoid: bool,
    /// The factor of `beta`, after its sigmoid. The default is 1.
    pub beta_scale: f32,
    /// Whether `q` and `k` are divided by their L2 norms. The default is `false`.
    pub l2_norm: bool,
    /// The factor of the output. The default is `1 / sqrt(K)`.
    pub scale: Option<f32>,
    /// The sequences and their slots.
    pub sequences: SequenceArgs<'a>,
    /// The states, all of one type: `f32`, `f16`, `bf16`, `i8` or `e4m3`. Each state is contiguous and
    /// aligned to 16 bytes.
    pub states: StateArgs<'a>,
    /// The layout of all the states. A call that has states must give it.
    pub layout: Option<StateLayout>,
    /// The scales of states of 8 bits, `[slots, Hv, V]`. Such states need a K that is a multiple of 16.
    pub scales: StateScaleArgs<'a>,
    /// The [rings](crate::DeltaRule::state_ring) that defer the writes to `state_pool`: `[slots, bytes]` of `u8`.
    pub state_ring: Option<TensorMut<'a>>,
    /// The workspace of a prefill: a vector of at least [`scratch_bytes`](Self::scratch_bytes) of `u8`,
    /// aligned to 16 bytes.
    pub scratch: Option<TensorMut<'a>>,
    /// Whether a long sequence of few heads is [split](crate::DeltaRule::split) over more CTAs. The default
    /// is `true`.
    pub split: bool,
    /// Whether to launch with programmatic dependent launch (PDL). The default is `true`.
    pub dependent_launch: bool,
    /// Whether a builder was given states in both layouts.
    pub(crate) mixes_layouts: bool,
}

impl<'a> DeltaRuleArgs<'a> {
    /// Describes the prefill of one sequence, which starts from zeros.
    #[inline]
    pub fn new(
        q: TensorRef<'a>,
        k: TensorRef<'a>,
        v: TensorRef<'a>,
        g: TensorRef<'a>,
        beta: TensorRef<'a>,
        o: TensorMut<'a>,
    ) -> Self {
        Self {
            mode: ScanMode::Prefill,
            q,
            k,
            v,
            g,
            beta,
            o,
            a_log: None,
            dt_bias: None,
            beta_sigmoid: false,
            beta_scale: 1.0,
            l2_norm: false,
            scale: None,
            sequences: SequenceArgs::new(SequenceBounds::Equal(1)),
            states: StateArgs::default(),
            layout: None,
            scales: StateScaleArgs::default(),
            state_ring: None,
            scratch: None,
            split: true,
            dependent_launch: true,
            mixes_layouts: false,
        }
    }

    /// Describes a decode step in which each token is a sequence of its own.
    #[inline]
    pub fn step(
        q: TensorRef<'a>,
        k: TensorRef<'a>,
        v: TensorRef<'a>,
        g: TensorRef<'a>,
        beta: TensorRef<'a>,
        o: TensorMut<'a>,
    ) -> Self {
        let bounds = SequenceBounds::Equal(v.shape().first().copied().unwrap_or(0));
        Self {
            mode: ScanMode::Decode,
            sequences: SequenceArgs::new(bounds),
            ..Self::new(q, k, v, g, beta, o)
        }
    }
}
