//! Checks a causal convolution, and enqueues its kernel.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::mixer::conv::{ConvParams, ConvStates, MAX_WIDTH, THREADS, TOKEN_TILE};

use super::args::Conv1dArgs;
use super::kernels;
use crate::device::{Device, LaunchConfig, StreamRef, Uses};
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::ops::recurrent::tensors::{contiguous, kernel_count, require_half};

impl Conv1dArgs<'_> {
    /// Checks the call and enqueues one kernel, as [`Conv1d::launch`](crate::Conv1d::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let dtype = require_half("input", self.input.dtype())?;
        let [tokens, channels] = self.input.layout("input", dtype)?.shape;
        let [_, width] = self.weight.layout("weight", dtype)?.shape;
        if !(1..=MAX_WIDTH).contains(&width) {
            let problem = format!("has a width of {width}, but it must be from 1 to {MAX_WIDTH}");
            return Err(Error::argument("weight", problem));
        }
        let mut operands = Operands::new(uses, "input", &[tokens, channels])?;
        let input = operands.matrix("input", Some(&self.input), dtype, Access::Read)?;
        let output = operands.matrix("output", Some(&self.output.0), dtype, Access::Write)?;
        let mut filters = Operands::new(uses, "weight", &[channels, width])?;
        let weights = filters.matrix("weight", Some(&self.weight), dtype, Access::Read)?;
        let bias = contiguous(&operands, "bias", self.bias.as_ref(), dtype, [channels])?;
        let sequences =
            self.sequences.check(device, &operands, kernel_count("input", "tokens", tokens)?)?;
        let [initial, last, checkpoint] = self
            .states
            .check_strided(&operands, &self.sequences, dtype, [0, channels, width - 1])?
            .map(|(pool, [_, channel_bytes, input_bytes])| ConvStates {
                pool,
                channel_bytes,
                input_bytes,
            });
        let (channels, shape) =
            (kernel_count("input", "channels", channels)?, operands.kernel_shape());
        if channels == 0 || sequences.count == 0 {
            return Ok(());
        }

        let (boundary_ctas, interior_ctas) =
            (channels.div_ceil(THREADS), shape.packs.div_ceil(THREADS));
        // A decode step's sequences are so short that the boundary CTAs make all of their outputs.
        let length = self.sequences.common_length(sequences.tokens);
        let has_interior = length.is_none_or(|length| length >= MAX_WIDTH as u32);
        let token_tiles = if has_interior { tokens.div_ceil(TOKEN_TILE as usize) } else { 0 };
        let ctas = sequences.count as usize * boundary_ctas as usize
            + token_tiles * interior_ctas as usize;
        let config = LaunchConfig {
            blocks: kernel_count("input", "CTAs", ctas)?,
            threads: THREADS,
            cluster: 1,
            shared_bytes: 0,
            dependent: self.dependent_launch,
        };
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
        // SAFETY: every operand has been checked, and the grid has the CTAs of each sequence and token tile.
        unsafe { device.launch(stream, kernels::conv(dtype), config, &params) }
    }
}
