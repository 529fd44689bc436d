//! The launch of a MoE finalize on one GPU.

use bytemuck::Zeroable;
use warpweld_kernels::fused::RowParams;
use warpweld_kernels::moe::FinalizeParams;

use super::args::MoeFinalizeArgs;
use super::check::CheckedExperts;
use super::kernels;
use crate::device::{Device, LaunchConfig, StreamRef, Uses};
use crate::dtype::{DType, ElementType};
use crate::error::{Error, Result};
use crate::ops::collective::heuristics::OccupancyLimit;

impl MoeFinalizeArgs<'_> {
    /// Checks the call and enqueues one kernel. After [`Self::prepare`] it neither allocates nor waits, so a
    /// CUDA graph can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    /// [`Device::prepare_moe_finalize`], for a type that is known only at run time.
    pub fn prepare(device: &Device, dtype: DType) -> Result<()> {
        kernels::prepare(device, ElementType::of("dtype", dtype)?)
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let CheckedExperts { element, shape, experts, shared, mut operands, whole_packs } =
            self.experts.check(device, uses)?;
        let (epilogue, output) = self.epilogue.check_steps(&mut operands, element.dtype())?;
        let stores_y = self.epilogue.output.is_some() || self.quantized.is_some();
        if !stores_y && (self.epilogue.changes_z() || !self.epilogue.stores_z()) {
            return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
        }
        let (quantized, padding, _) = match &self.quantized {
            Some(to) => to.check_for_all_reduce(&mut operands)?,
            None => Zeroable::zeroed(),
        };
        if shape.contains(&0) {
            return Ok(());
        }
        let mut rows = RowParams { shape: operands.kernel_shape(), epilogue, output, quantized };
        rows.shape.whole_packs = rows.shape.whole_packs.min(whole_packs);
        let mut params =
            FinalizeParams { experts, shared, area: Zeroable::zeroed(), rows, padding };
        let limit = OccupancyLimit::new(device.info(), 1, u32::MAX);
        let (kernel, config) = kernels::choose(element, &mut params, limit);
        let config = LaunchConfig { dependent: self.dependent_launch, ..config };
        // SAFETY: the checks have found every operand to have the shape in `params`, and the kernel and its
        // grid were chosen for that shape and those alignments.
        unsafe { device.launch(stream, kernel, config, &params) }
    }
}
