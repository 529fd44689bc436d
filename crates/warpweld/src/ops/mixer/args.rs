//! The arguments of the convolution and the gated norm.

use crate::ops::recurrent::args::{SequenceArgs, SequenceBounds, StateArgs};
use crate::tensor::{TensorMut, TensorRef};

/// A causal, depthwise convolution. This is the untyped form of [`Conv1d`](crate::Conv1d).
///
/// `input` is `f16` or `bf16`, and the weights, the bias, the output and the states have its type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Conv1dArgs<'a> {
    /// The input, `[tokens, channels]`.
    pub input: TensorRef<'a>,
    /// The filters, `[channels, W]`, with W from 1 to 4. The first weight is that of the oldest input.
    pub weight: TensorRef<'a>,
    /// The output, `[tokens, channels]`.
    pub output: TensorMut<'a>,
    /// The bias, `[channels]`.
    pub bias: Option<TensorRef<'a>>,
    /// The sequences and their slots.
    pub sequences: SequenceArgs<'a>,
    /// The states, `[slots, channels, W - 1]` with any strides. A state holds a sequence's latest inputs,
    /// oldest first.
    pub states: StateArgs<'a>,
    /// Whether the sum goes through SiLU. The default is `true`.
    pub silu: bool,
    /// Whether to launch with programmatic dependent launch (PDL). The default is `true`.
    pub dependent_launch: bool,
}

impl<'a> Conv1dArgs<'a> {
    /// Describes the convolution of one sequence, with zeros before its first token.
    #[inline]
    pub fn new(input: TensorRef<'a>, weight: TensorRef<'a>, output: TensorMut<'a>) -> Self {
        Self {
            input,
            weight,
            output,
            bias: None,
            sequences: SequenceArgs::new(SequenceBounds::Equal(1)),
            states: StateArgs::default(),
            silu: true,
            dependent_launch: true,
        }
    }
}

/// A gated RMSNorm. This is the untyped form of [`GatedNorm`](crate::GatedNorm).
///
/// `input` is `f16` or `bf16`, and `z`, `gamma` and `output` have its type. A call needs `output` and
/// `gamma`, or `give_sums`, or all three.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatedNormArgs<'a> {
    /// The input, `[tokens, channels]`.
    pub input: TensorRef<'a>,
    /// The gate, `[tokens, channels]`.
    pub z: TensorRef<'a>,
    /// The weights, `[channels]`.
    pub gamma: Option<TensorRef<'a>>,
    /// The number that is added to the mean square. It must be finite and not negative. The default is 0.
    pub eps: f32,
    /// The output, `[tokens, channels]`.
    pub output: Option<TensorMut<'a>>,
    /// The number of groups that are normalised separately. The default is 1. A group has a multiple of 8
    /// channels, and at most 16,384.
    pub groups: usize,
    /// Whether the gate is applied after the norm. The default is `false`.
    pub gate_last: bool,
    /// The tensor that receives each group's sum of squares, `[tokens, groups]` of `f32`.
    pub give_sums: Option<TensorMut<'a>>,
    /// The sums of squares to normalise by, `[tokens, groups]` of `f32`, and the number of channels that
    /// each was summed over.
    pub take_sums: Option<(TensorRef<'a>, usize)>,
    /// Whether to launch with programmatic dependent launch (PDL). The default is `true`.
    pub dependent_launch: bool,
}

impl<'a> GatedNormArgs<'a> {
    /// Describes the norm of `input * silu(z)` as one group. The call has no output yet.
    #[inline]
    pub fn new(input: TensorRef<'a>, z: TensorRef<'a>) -> Self {
        Self {
            input,
            z,
            gamma: None,
            eps: 0.0,
            output: None,
            groups: 1,
            gate_last: false,
            give_sums: None,
            take_sums: None,
            dependent_launch: true,
        }
    }
}
