//! The Mamba-2 mixer: the convolution, the scan, the decode step and the gated norm.

use candle_core::{DType, Tensor};
use warpweld::untyped::{
    Conv1dArgs, GatedNormArgs, ScanArgs, ScanMode, SequenceArgs, SequenceBounds, StateArgs,
};

use crate::call::Call;
use crate::error::Result;
use crate::kernels::Kernels;
use crate::pending::Pending;

/// How the tokens divide into sequences, and where their states are. Without a pool, each sequence starts
/// from zeros and keeps no state.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sequences<'a> {
    count: usize,
    offsets: Option<&'a Tensor>,
    state_pool: Option<&'a Tensor>,
    slots: Option<&'a Tensor>,
    resumed: Option<&'a Tensor>,
}

impl<'a> Sequences<'a> {
    /// The tokens divide evenly among `count` sequences.
    pub fn equal(count: usize) -> Self {
        Self { count, ..Self::default() }
    }

    /// Sequence `i` has the tokens `offsets[i]..offsets[i + 1]`. The table is `I32`.
    pub fn packed(offsets: &'a Tensor) -> Self {
        Self { offsets: Some(offsets), ..Self::default() }
    }

    /// The states, one for each slot, which the call updates in place. Its clones change with it.
    pub fn state_pool(self, pool: &'a Tensor) -> Self {
        Self { state_pool: Some(pool), ..self }
    }

    /// Each sequence's slot, as `I32`. The default is its index. A negative slot marks padding, whose
    /// outputs are zeros.
    pub fn slots(self, slots: &'a Tensor) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Whether each sequence starts from its slot and not from zeros, as `U8`. By default all do.
    pub fn resumed(self, resumed: &'a Tensor) -> Self {
        Self { resumed: Some(resumed), ..self }
    }

    fn lend<'c>(self, call: &'c Call<'_>) -> Result<(SequenceArgs<'c>, StateArgs<'c>)> {
        let offsets = call.read_some("offsets", self.offsets)?;
        let mut args = SequenceArgs::new(
            offsets.map_or(SequenceBounds::Equal(self.count), SequenceBounds::Offsets),
        );
        (args.slots, args.null_slot) =
            (call.read_some("slots", self.slots)?, self.slots.and(Some(-1)));
        args.resumed = call.read_some("resumed", self.resumed)?;
        let mut states = StateArgs::default();
        states.state_pool = self.state_pool.map(|it| call.write("state_pool", it)).transpose()?;
        Ok((args, states))
    }

    /// Allocates the result. Offsets may leave out some tokens, which no kernel then writes.
    fn output(self, kernels: &Kernels, like: &Tensor) -> Result<Tensor> {
        match self.offsets {
            Some(_) => Ok(Tensor::zeros(like.shape(), like.dtype(), &kernels.candle)?),
            None => kernels.allocate(like.shape(), like.dtype()),
        }
    }
}

/// The operands of a scan or a decode step. [`warpweld::Scan`] has the recurrence.
#[derive(Clone, Copy, Debug)]
pub struct Scan<'a> {
    /// The input, `[tokens, heads, P]`.
    pub x: &'a Tensor,
    /// The step size before its bias and softplus, `[tokens, heads]`.
    pub dt: &'a Tensor,
    /// The rate of decay, `[heads]`. A model's is `-exp(A_log)`.
    pub a: &'a Tensor,
    /// The projection into the state, `[tokens, groups, N]`.
    pub b: &'a Tensor,
    /// The projection out of the state, `[tokens, groups, N]`.
    pub c: &'a Tensor,
    /// The weight of the skip connection, `[heads]` or `[heads, P]`.
    pub d: Option<&'a Tensor>,
    /// The bias of `dt`, `[heads]`.
    pub dt_bias: Option<&'a Tensor>,
    /// Whether `dt` goes through softplus after its bias.
    pub dt_softplus: bool,
}

impl Kernels {
    /// Returns the SiLU of a causal convolution of `[tokens, channels]` by `[channels, W]`. The states
    /// are `[slots, channels, W - 1]`.
    pub fn conv1d(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        sequences: Sequences<'_>,
    ) -> Result<Tensor> {
        let output = sequences.output(self, input)?;
        self.lend(|call| {
            let (input, weight) = (call.read("input", input)?, call.read("weight", weight)?);
            let mut args = Conv1dArgs::new(input, weight, call.write("output", &output)?);
            args.bias = call.read_some("bias", bias)?;
            (args.sequences, args.states) = sequences.lend(call)?;
            Ok(args.launch(call.device(), call.stream())?)
        })?;
        Ok(output)
    }

    /// Scans prompts on tensor cores, and returns `[tokens, heads, P]`. The states are `[slots, heads, P, N]`.
    pub fn scan(&self, scan: Scan<'_>, sequences: Sequences<'_>) -> Result<Tensor> {
        self.recur(ScanMode::Prefill, scan, sequences)
    }

    /// Like [`scan`](Self::scan), but token by token, which is faster for one token or a few.
    pub fn decode_step(&self, scan: Scan<'_>, sequences: Sequences<'_>) -> Result<Tensor> {
        self.recur(ScanMode::Decode, scan, sequences)
    }

    fn recur(&self, mode: ScanMode, scan: Scan<'_>, sequences: Sequences<'_>) -> Result<Tensor> {
        let y = sequences.output(self, scan.x)?;
        self.lend(|call| {
            let Scan { x, dt, a, b, c, d, dt_bias, dt_softplus } = scan;
            let (x, dt, a) = (call.read("x", x)?, call.read("dt", dt)?, call.read("a", a)?);
            let (b, c) = (call.read("b", b)?, call.read("c", c)?);
            let mut args = ScanArgs::new(x, dt, a, b, c, call.write("y", &y)?);
            (args.d, args.dt_bias) = (call.read_some("d", d)?, call.read_some("dt_bias", dt_bias)?);
            (args.mode, args.dt_softplus) = (mode, dt_softplus);
            (args.sequences, args.states) = sequences.lend(call)?;
            if let bytes @ 1.. = args.scratch_bytes()? {
                args.scratch = Some(call.write("scratch", &self.allocate(bytes, DType::U8)?)?);
            }
            Ok(args.launch(call.device(), call.stream())?)
        })?;
        Ok(y)
    }

    /// Normalises `input * silu(z)`, which is `[tokens, channels]`, in `groups` equal parts of each row.
    pub fn gated_norm<'a>(
        &'a self,
        input: &'a Tensor,
        z: &'a Tensor,
        gamma: &'a Tensor,
        eps: f32,
        groups: usize,
    ) -> Pending<'a> {
        Pending::new(self, input, input.shape(), move |call, outputs| {
            let mut args = GatedNormArgs::new(call.read("input", input)?, call.read("z", z)?);
            (args.gamma, args.eps, args.groups) = (Some(call.read("gamma", gamma)?), eps, groups);
            (args.output, args.to) = outputs;
            Ok(args.launch(call.device(), call.stream())?)
        })
    }
}
