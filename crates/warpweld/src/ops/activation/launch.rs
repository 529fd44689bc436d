//! The launch of an activation.

use warpweld_kernels::activation::ActivationParams;

use super::args::ActivationArgs;
use super::heuristics;
use crate::device::{Device, StreamRef, Uses};
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::operands::Access;
use crate::ops::quantize::launch::sequence::{Sequence, check_destination};

impl ActivationArgs<'_> {
    /// Checks the call and enqueues one kernel, or four if it measures the input for a global scale. After
    /// [`prepare_activation`](crate::untyped::prepare_activation) it neither allocates nor waits, so a CUDA
    /// graph can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let dtype = ElementType::of("input", self.input.dtype())?.into();
        let params = self.check(device, uses)?;
        let choose = |params: &mut _| heuristics::choose(dtype, params, device.info());
        let sequence =
            Sequence { device, stream, to: self.to.as_ref(), dependent: self.dependent_launch };
        // SAFETY: `check` has found every operand to have the shape in `params`, and `heuristics` chooses a
        // kernel and its grid for that shape and those alignments.
        unsafe { sequence.launch(params, choose) }
    }

    /// Checks every argument, and returns the kernel's parameters without their grid.
    fn check(&self, device: &Device, uses: &Uses) -> Result<ActivationParams> {
        let formula = self.check_formula()?;
        let (inputs, mut operands) = self.check_inputs(uses, formula.second)?;
        let output = self.output.as_ref().map(|output| &output.0);
        let output = operands.matrix("output", output, self.input.dtype(), Access::Write)?;
        let (to, row_counts) = (self.to.as_ref(), self.row_counts.as_ref());
        let mut common = check_destination(device, &mut operands, to, row_counts)?;
        (common.rows.shape, common.rows.output) = (operands.kernel_shape(), output);
        Ok(ActivationParams { common, inputs, formula })
    }
}
