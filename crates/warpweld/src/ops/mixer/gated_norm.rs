//! Checks a gated RMSNorm, and enqueues its kernel.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::element::PACK;
use warpweld_kernels::mixer::gated_norm::{GatedNormParams, PACKS, SHARED_BYTES};
use warpweld_simt::warp::WARP_SIZE;

use super::args::GatedNormArgs;
use super::kernels;
use crate::device::{Device, LaunchConfig, StreamRef, Uses};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::ops::recurrent::tensors::{contiguous, kernel_count, require_half};

/// The most channels in a group, which is what a CTA of 1024 threads holds in registers.
const MAX_GROUP_WIDTH: usize = 1024 * PACKS * PACK;

impl GatedNormArgs<'_> {
    /// Checks the call and enqueues one kernel, as [`GatedNorm::launch`](crate::GatedNorm::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let dtype = require_half("input", self.input.dtype())?;
        let [tokens, channels] = self.input.layout("input", dtype)?.shape;
        let (width, by_group) = (self.group_width(channels)?, [tokens, self.groups]);
        self.check_options(width)?;
        let output = self.output.as_ref().map(|output| &output.0);
        let sums_out = self.give_sums.as_ref().map(|sums| &sums.0);
        let (sums_in, summed_channels) = match &self.take_sums {
            Some((sums, channels)) => (Some(sums), *channels),
            None => (None, width),
        };
        let mut operands = Operands::new(uses, "input", &[tokens, channels])?;
        let params = GatedNormParams {
            input: operands.matrix("input", Some(&self.input), dtype, Access::Read)?,
            gate: operands.matrix("z", Some(&self.z), dtype, Access::Read)?,
            weight: operands.weights("gamma", self.gamma.as_ref(), dtype)?,
            output: operands.matrix("output", output, dtype, Access::Write)?,
            sums_out: contiguous(&operands, "give_sums", sums_out, DType::F32, by_group)?,
            sums_in: contiguous(&operands, "take_sums", sums_in, DType::F32, by_group)?,
            groups: Divisor::new(kernel_count("input", "channels", channels)? / width as u32),
            packs: (width / PACK) as u32,
            aligned: (operands.kernel_shape().whole_packs > 0).into(),
            gates_last: self.gate_last.into(),
            squares: summed_channels as f32,
            eps: self.eps,
        };
        let blocks = kernel_count("input", "CTAs", tokens.saturating_mul(self.groups))?;
        if blocks == 0 {
            return Ok(());
        }
        let config = LaunchConfig {
            blocks,
            threads: params.packs.div_ceil(PACKS as u32).next_multiple_of(WARP_SIZE),
            cluster: 1,
            shared_bytes: SHARED_BYTES,
            dependent: self.dependent_launch,
        };
        // SAFETY: every operand has been checked, and each group of each token has a CTA that covers it.
        unsafe { device.launch(stream, kernels::gated_norm(dtype), config, &params) }
    }

    /// The number of channels in a group, if the kernel can take it.
    fn group_width(&self, channels: usize) -> Result<usize> {
        let groups = self.groups;
        let width = channels.checked_div(groups).filter(|width| {
            width * groups == channels
                && (PACK..=MAX_GROUP_WIDTH).contains(width)
                && width % PACK == 0
        });
        width.ok_or_else(|| {
            let problem = format!(
                "is {groups}, which does not divide {channels} channels into groups whose width is a \
                 multiple of {PACK}, up to {MAX_GROUP_WIDTH}"
            );
            Error::argument("groups", problem)
        })
    }

    fn check_options(&self, width: usize) -> Result<()> {
        let (argument, problem) = match &self.take_sums {
            _ if self.output.is_none() && self.give_sums.is_none() => {
                ("output", "is missing, and so is `give_sums`".into())
            }
            _ if self.gamma.is_some() != self.output.is_some() => {
                ("output", "and the `gamma` of `rms_norm` must be given together".into())
            }
            _ if !(self.eps.is_finite() && self.eps >= 0.0) => {
                ("eps", format!("is {}, but must be finite and not negative", self.eps))
            }
            Some((_, channels)) if *channels < width => (
                "take_sums",
                format!(
                    "are sums over {channels} channels, but a group has {width} in this call alone"
                ),
            ),
            _ => return Ok(()),
        };
        Err(Error::argument(argument, problem))
    }
}
