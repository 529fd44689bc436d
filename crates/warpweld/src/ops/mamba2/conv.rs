//! The causal convolution before the scan.

use std::marker::PhantomData;

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::mamba2::conv::{ConvParams, ConvStates, MAX_WIDTH, THREADS, TOKEN_TILE};

use super::states::{Given, StateTensors};
use super::tensors::{Tensors, byte_strides, count};
use super::{Sequences, kernels};
use crate::device::{LaunchConfig, Uses};
use crate::ops::check::{Access, Checker};
use crate::tensor::Layout;
use crate::{Device, Error, Half, Result, StreamRef, View, ViewMut};

/// A convolution that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Conv1d<'a, T> {
    device: &'a Device,
    input: Layout<2>,
    weight: Layout<2>,
    output: Layout<2>,
    bias: Option<Layout<1>>,
    sequences: Sequences<'a>,
    states: StateTensors<3>,
    silu: bool,
    dependent: bool,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing `output[t] = silu(bias + sum of weight[k] * input[t - W + 1 + k])`, for each
    /// channel, in `f32`. By default the tokens are one sequence, with zeros before it.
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
    pub fn conv1d<'a, T: Half>(
        &'a self,
        input: View<'a, T, 2>,
        weight: View<'a, T, 2>,
        output: ViewMut<'a, T, 2>,
    ) -> Conv1d<'a, T> {
        Conv1d {
            device: self,
            input: input.layout,
            weight: weight.layout,
            output: output.layout,
            bias: None,
            sequences: Sequences::equal(1),
            states: StateTensors::default(),
            silu: true,
            dependent: true,
            element: PhantomData,
        }
    }
}

impl<'a, T: Half> Conv1d<'a, T> {
    /// Divides the tokens into sequences, and names their slots.
    pub fn sequences(self, sequences: Sequences<'a>) -> Self {
        Self { sequences, ..self }
    }

    /// Adds a number for each channel.
    pub fn bias(self, bias: View<'a, T, 1>) -> Self {
        Self { bias: Some(bias.layout), ..self }
    }

    /// Whether the sum goes through SiLU, as it does by default.
    pub fn silu(self, silu: bool) -> Self {
        Self { silu, ..self }
    }

    /// Updates states in place, and takes the checkpoints. A state is the last W - 1 inputs, oldest
    /// first, and the pool is `[slots, channels, W - 1]`, with any strides.
    ///
    /// The next three methods each take over one of the pool's roles.
    pub fn state_pool(mut self, pool: ViewMut<'a, T, 3>) -> Self {
        self.states.pool = Self::given("state_pool", pool.layout);
        self
    }

    /// Reads the starting states from here.
    pub fn initial_states(mut self, states: View<'a, T, 3>) -> Self {
        self.states.initial = Self::given("initial_states", states.layout);
        self
    }

    /// Writes the last states here. A short sequence's keeps the tail of its starting state.
    pub fn last_states(mut self, states: ViewMut<'a, T, 3>) -> Self {
        self.states.last = Self::given("last_states", states.layout);
        self
    }

    /// Writes the [checkpoints](Sequences::checkpoints) here.
    pub fn checkpoint_states(mut self, states: ViewMut<'a, T, 3>) -> Self {
        self.states.checkpoint = Self::given("checkpoint_states", states.layout);
        self
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    fn given(name: &'static str, layout: Layout<3>) -> Option<Given<3>> {
        Some(Given { name, layout, element: T::TYPE })
    }

    /// Checks the call and enqueues one kernel, as [`Scan::launch`](crate::Scan::launch) does.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let uses = &Uses::new(self.device);
        let (stream, tensors) = (uses.on(stream.into())?, Tensors(uses));
        let ([tokens, channels], width) = (self.input.shape, self.weight.shape[1]);
        if !(1..=MAX_WIDTH).contains(&width) {
            return Err(Error::argument(
                "weight",
                format!("has a width of {width}, but it must be from 1 to {MAX_WIDTH}"),
            ));
        }
        let mut checker = Checker::new(uses, self.input.shape);
        let input = checker.matrix::<T>("input", Some(self.input), Access::Read)?;
        let output = checker.matrix::<T>("output", Some(self.output), Access::Write)?;
        let weights = Checker::new(uses, [channels, width]).matrix::<T>(
            "weight",
            Some(self.weight),
            Access::Read,
        )?;
        let bias = tensors.dense("bias", self.bias, [channels])?;
        let sequences =
            self.sequences.check(self.device, tensors, count("input", "tokens", tokens)?)?;
        let pools = self.states.check(tensors, &self.sequences, [0, channels, width - 1])?;
        let [initial, last, checkpoint] = [0, 1, 2].map(|role| {
            let strides =
                self.states.roles()[role].map(|given| byte_strides(&given.layout, size_of::<T>()));
            let [_, channel_bytes, input_bytes] = strides.unwrap_or_default();
            ConvStates { pool: pools[role], channel_bytes, input_bytes }
        });
        let (channels, shape) = (count("input", "channels", channels)?, checker.walked());
        if channels == 0 || sequences.count == 0 {
            return Ok(());
        }

        let (boundary_ctas, interior_ctas) =
            (channels.div_ceil(THREADS), shape.packs.div_ceil(THREADS));
        let only_openings =
            self.sequences.length(sequences.tokens).is_some_and(|it| it < MAX_WIDTH as u32);
        let runs = if only_openings { 0 } else { tokens.div_ceil(TOKEN_TILE as usize) };
        let blocks =
            sequences.count as usize * boundary_ctas as usize + runs * interior_ctas as usize;
        let blocks = count("input", "blocks", blocks)?;
        let params = ConvParams {
            input,
            output,
            weights,
            bias,
            sequences,
            initial,
            last,
            checkpoint,
            boundary_ctas: Divisor::new(boundary_ctas),
            interior_ctas: Divisor::new(interior_ctas),
            channels,
            whole_packs: shape.whole_packs,
            width: width as u32,
            silu: self.silu.into(),
        };
        let config = LaunchConfig {
            blocks,
            threads: THREADS,
            cluster: 1,
            shared_bytes: 0,
            dependent: self.dependent,
        };
        // SAFETY: every operand has been checked, and each sequence and run has its blocks.
        unsafe { self.device.launch(stream, kernels::conv::<T>(), config, &params) }
    }
}
