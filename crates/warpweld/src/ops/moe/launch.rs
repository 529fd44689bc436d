//! The launch of a MoE finalize on one GPU.

use bytemuck::Zeroable;
use warpweld_kernels::moe::FinalizeParams;
use warpweld_kernels::quantizers::QuantizeParams;

use super::args::MoeFinalizeArgs;
use super::check::CheckedExperts;
use super::kernels;
use crate::device::{Device, StreamRef, Uses};
use crate::dtype::{DType, ElementType};
use crate::error::{Error, Result};
use crate::ops::quantize::format::Format;
use crate::ops::quantize::launch::sequence::{Sequence, check_destination};

impl MoeFinalizeArgs<'_> {
    /// Checks the call and enqueues one kernel, or four if it computes a global scale. After [`Self::prepare`] it neither allocates nor waits, so a
    /// CUDA graph can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    /// [`Device::prepare_moe_finalize`], for a type that is known only at run time.
    pub fn prepare(device: &Device, dtype: DType) -> Result<()> {
        kernels::prepare(device, ElementType::of("dtype", dtype)?)?;
        Sequence::prepare(device)
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let CheckedExperts { element, experts, shared, mut operands, whole_packs, .. } =
            self.experts.check(device, uses)?;
        let (epilogue, output) = self.epilogue.check_steps(&mut operands, element.dtype())?;
        let stores_y = self.epilogue.output.is_some() || self.quantized.is_some();
        if !stores_y && (self.epilogue.changes_z() || !self.epilogue.stores_z()) {
            return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
        }
        let to = self.quantized.as_ref();
        if to.is_some_and(|to| to.format == Format::Fp8PerBlock) {
            let problem =
                "is Fp8PerBlock, which spans rows; quantize `output` with `Device::quantize`";
            return Err(Error::argument("to", problem));
        }
        let mut common = check_destination(device, &mut operands, to, None)?;
        let QuantizeParams { input, rows, .. } = &mut common;
        (*input, rows.shape, rows.epilogue, rows.output) =
            (shared, operands.kernel_shape(), epilogue, output);
        rows.shape.whole_packs = rows.shape.whole_packs.min(whole_packs);
        let params = FinalizeParams { experts, area: Zeroable::zeroed(), common };
        let sequence = Sequence { device, stream, to, dependent: self.dependent_launch };
        // SAFETY: the checks have found every operand to have the shape in `params`, and the kernel and its
        // grid are chosen for that shape and those alignments.
        unsafe {
            sequence.launch(params, |params| Ok(kernels::choose(element, params, device.info())))
        }
    }
}
