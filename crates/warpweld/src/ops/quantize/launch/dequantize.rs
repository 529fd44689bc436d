//! The launch that turns codes and scales back into values.

use warpweld_kernels::quantizers::DequantizeParams;
use warpweld_kernels::table::dequantize;

use crate::device::{Device, StreamRef, Uses};
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::operands::{Access, Operands};
use crate::ops::quantize::args::DequantizeArgs;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::row_counts::check_batch;

impl DequantizeArgs<'_> {
    /// Checks the call and enqueues one kernel. After [`prepare_format`](crate::untyped::prepare_format)
    /// it neither allocates nor waits, so a CUDA graph can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let values = &self.output.0;
        let dtype = ElementType::of("output", values.dtype())?.into();
        let mut operands = Operands::new(uses, "output", values.shape())?;
        let output = operands.matrix("output", Some(values), values.dtype(), Access::Write)?;
        let batch = check_batch(device, &operands, self.row_counts.as_ref())?;
        let input = self.from.check(&mut operands)?;
        if values.shape().contains(&0) {
            return Ok(());
        }
        let shape = operands.kernel_shape();
        let (tiles, mut config) = heuristics::dequantize(&shape, &batch, device.info())?;
        config.dependent = self.dependent_launch;
        let params = DequantizeParams { input, output, shape, batch, tiles };
        let has_one_scale = input.scale_rows.value() == 0;
        let kernel =
            if has_one_scale { &dequantize::any } else { &dequantize::scaled_rows }.of(dtype);
        // SAFETY: every operand has been checked against `shape`, and the grid has one CTA for each of
        // the tiles that cover it.
        unsafe { device.launch(stream, kernel, config, &params) }
    }
}
