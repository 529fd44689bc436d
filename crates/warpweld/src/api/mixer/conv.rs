//! The builder of the causal convolution that precedes the scan.

use std::marker::PhantomData;

use crate::api::mamba2::Sequences;
use crate::device::{Device, StreamRef};
use crate::dtype::Half;
use crate::error::Result;
use crate::ops::mixer::args::Conv1dArgs;
use crate::tensor::{View, ViewMut};

/// A convolution that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Conv1d<'a, T> {
    device: &'a Device,
    args: Conv1dArgs<'a>,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing a causal, depthwise convolution. For each channel it computes
    /// `output[t] = silu(bias + sum of weight[k] * input[t - W + 1 + k])` in `f32`. By default the tokens
    /// are one sequence, with zeros before it.
    ///
    /// `input` and `output` are `[tokens, channels]`. `weight` is `[channels, W]`, with W from 1 to 4.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (x, weight) = (device.upload(&[f16::ONE; 3])?, device.upload(&[f16::ONE; 2])?);
    /// let (mut y, mut pool) = (device.zeros::<f16>(3)?, device.upload(&[f16::NEG_ONE])?);
    /// device
    ///     .conv1d(x.view([3, 1])?, weight.view([1, 2])?, y.view_mut([3, 1])?)
    ///     .state_pool(pool.view_mut([1, 1, 1])?)
    ///     .silu(false)
    ///     .launch(&stream)?;
    /// assert_eq!(y.read(&stream)?, [0.0, 2.0, 2.0].map(f16::from_f32));
    /// assert_eq!(pool.read(&stream)?, [f16::ONE]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("causal_conv1d_fn", "causal_conv1d_update"))]
    #[inline]
    pub fn conv1d<'a, T: Half>(
        &'a self,
        input: View<'a, T, 2>,
        weight: View<'a, T, 2>,
        output: ViewMut<'a, T, 2>,
    ) -> Conv1d<'a, T> {
        let args = Conv1dArgs::new(input.into(), weight.into(), output.into());
        Conv1d { device: self, args, element: PhantomData }
    }
}

impl<'a, T: Half> Conv1d<'a, T> {
    /// Divides the tokens into sequences, and names their slots.
    #[inline]
    pub fn sequences(mut self, sequences: Sequences<'a>) -> Self {
        self.args.sequences = sequences.into();
        self
    }

    /// Adds one number for each channel, before the SiLU.
    #[inline]
    pub fn bias(mut self, bias: View<'a, T, 1>) -> Self {
        self.args.bias = Some(bias.into());
        self
    }

    /// Whether the sum goes through SiLU, as it does by default.
    #[inline]
    pub fn silu(mut self, silu: bool) -> Self {
        self.args.silu = silu;
        self
    }

    /// Updates states in place in a pool of `[slots, channels, W - 1]`, which also receives the checkpoints.
    /// A state holds a sequence's last W - 1 inputs, oldest first. The pool may have any strides.
    ///
    /// [`initial_states`](Self::initial_states), [`last_states`](Self::last_states) and
    /// [`checkpoint_states`](Self::checkpoint_states) each take over one of the pool's three roles.
    #[doc(alias = "conv_state")]
    #[inline]
    pub fn state_pool(mut self, pool: ViewMut<'a, T, 3>) -> Self {
        self.args.states.state_pool = Some(pool.into());
        self
    }

    /// Reads the initial states from this tensor.
    #[inline]
    pub fn initial_states(mut self, states: View<'a, T, 3>) -> Self {
        self.args.states.initial_states = Some(states.into());
        self
    }

    /// Writes the last states to this tensor. For a sequence of fewer than W - 1 tokens, the last state begins
    /// with the newest inputs of the initial state.
    #[inline]
    pub fn last_states(mut self, states: ViewMut<'a, T, 3>) -> Self {
        self.args.states.last_states = Some(states.into());
        self
    }

    /// Writes the [checkpoints](Sequences::checkpoints) to this tensor.
    #[inline]
    pub fn checkpoint_states(mut self, states: ViewMut<'a, T, 3>) -> Self {
        self.args.states.checkpoint_states = Some(states.into());
        self
    }

    /// Whether to use programmatic dependent launch (PDL), as is the default. See
    /// [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    #[doc(alias = "pdl")]
    #[inline]
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.args.dependent_launch = dependent;
        self
    }

    /// Checks the call and enqueues one kernel, with the guarantees of [`Scan::launch`](crate::Scan::launch).
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
