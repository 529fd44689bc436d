//! Checks a norm's arguments, and enqueues its kernel.

use bytemuck::Zeroable;
use warpweld_kernels::fused::RowParams;
use warpweld_kernels::quantizers::{Gaps, QuantizeParams};

use super::args::NormArgs;
use super::heads::check_heads;
use crate::device::{Device, StreamRef, Uses};
use crate::dtype::ElementType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::ops::quantize::format::Format;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::launch::sequence::{Sequence, check_destination};
use crate::tensor::TensorRef;

impl NormArgs<'_> {
    /// Checks the call and enqueues one kernel, or four if it computes a global scale. After
    /// [`prepare_norm`](crate::untyped::prepare_norm), or with a quantizer after
    /// [`prepare_format`](crate::untyped::prepare_format), it neither allocates nor waits, so a CUDA graph
    /// can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let missing =
            || Error::argument("input", "is missing, and there is no `output` to work in place");
        let input = self.input.as_ref().or(self.output()).ok_or_else(missing)?;
        let dtype = ElementType::of("input", input.dtype())?.into();
        let params = self.check(device, uses, input)?;
        let to = self.quantized.as_ref();
        let only_quantizes = self.epilogue.is_empty() && params.gaps.are_zero();
        let choose = |params: &mut QuantizeParams| match to.map(|to| to.format) {
            Some(Format::Fp8PerBlock) if !only_quantizes => {
                let problem = "is Fp8PerBlock, which spans rows, and so takes no step, no output \
                               and no heads; quantize `output` with `Device::quantize`";
                Err(Error::argument("to", problem))
            }
            Some(format) => {
                heuristics::quantize(format, dtype, params, !only_quantizes, device.info())
            }
            None => Ok(heuristics::row_kernel(None, dtype, params, device.info())),
        };
        let sequence = Sequence { device, stream, to, dependent: self.dependent_launch };
        // SAFETY: `check` has found every operand to have the shape in `params`, and `heuristics` chooses a
        // kernel and its grid for that shape and those alignments.
        unsafe { sequence.launch(params, choose) }
    }

    fn output(&self) -> Option<&TensorRef<'_>> {
        self.epilogue.output.as_ref().map(|output| &output.0)
    }

    /// Checks every argument, and returns the kernel's parameters without their grid.
    fn check(&self, device: &Device, uses: &Uses, input: &TensorRef) -> Result<QuantizeParams> {
        let (steps, dtype) = (&self.epilogue, input.dtype());
        let operands = &mut Operands::new(uses, "input", input.shape())?;
        let (input, input_gap) = check_heads(operands, "input", input, dtype, Access::Read)?;
        let (to, row_counts) = (self.quantized.as_ref(), self.row_counts.as_ref());
        let params = check_destination(device, operands, to, row_counts)?;
        let epilogue = steps.check_without_output(operands, dtype)?;
        let stores_y = steps.output.is_some() || self.quantized.is_some();
        if !stores_y && (steps.changes_z() || !steps.stores_z()) {
            return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
        }
        let (output, output_gap) = match self.output() {
            Some(output) => check_heads(operands, "output", output, dtype, Access::Write)?,
            None => Zeroable::zeroed(),
        };
        let rows = RowParams { shape: operands.kernel_shape(), epilogue, output, ..params.rows };
        let gaps = Gaps { input: input_gap, output: output_gap };
        Ok(QuantizeParams { input, rows, gaps, ..params })
    }
}
