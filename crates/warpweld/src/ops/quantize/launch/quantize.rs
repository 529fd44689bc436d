//! The launch of a quantizer, alone or after a residual and RMSNorm.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::fused::RowParams;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::{Code, Quantized};
use warpweld_kernels::quantizers::{InputScale, QuantizeParams};

use super::sequence::Sequence;
use crate::device::{Device, StreamRef, Uses};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{self, Access, Operands};
use crate::ops::quantize::args::QuantizeArgs;
use crate::ops::quantize::check::input_type;
use crate::ops::quantize::format::Format;
use crate::ops::quantize::global_scale::RowAccess;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::quantized::Scales;
use crate::ops::quantize::row_counts::check_batch;
use crate::ops::quantize::shape::MAX_COLUMNS;
use crate::tensor::product;

impl QuantizeArgs<'_> {
    /// Checks the call and enqueues one kernel, or four if it computes a global scale of several rows.
    /// After
    /// [`prepare_format`](crate::untyped::prepare_format) it neither allocates nor waits, so a CUDA graph
    /// can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let format = self.to.format;
        let dtype = input_type("input", self.input.dtype())?;
        let params = self.check(device, uses)?;
        let fused = !self.epilogue.is_empty();
        let choose =
            |params: &mut _| heuristics::quantize(format, dtype, params, fused, device.info());
        let sequence =
            Sequence { device, stream, to: Some(&self.to), dependent: self.dependent_launch };
        // SAFETY: `check` has found every operand to have the shape in `params`, and `heuristics` chooses a
        // kernel and its grid for that shape and those alignments.
        unsafe { sequence.launch(params, choose) }
    }

    /// Checks every argument, and returns the kernel's parameters without their tiles.
    fn check(&self, device: &Device, uses: &Uses) -> Result<QuantizeParams> {
        let (dtype, format) = (self.input.dtype(), self.to.format);
        let (fused, has_row_counts) = (!self.epilogue.is_empty(), self.row_counts.is_some());
        let mut operands = Operands::new(uses, "input", self.input.shape())?;
        let input = operands.matrix("input", Some(&self.input), dtype, Access::Read)?;
        let batch = check_batch(device, &operands, self.row_counts.as_ref())?;
        let access =
            if dtype == DType::E4m3 { RowAccess::OnlyTiles } else { RowAccess::RowsOrTiles };
        let (quantized, padding) = self.to.check_with(&mut operands, has_row_counts, access)?;
        if fused && dtype == DType::E4m3 {
            let problem = "is FP8, which takes no residual, norm or output; dequantize it first";
            return Err(Error::argument("input", problem));
        }
        let (epilogue, output) = self.epilogue.check_steps(&mut operands, dtype)?;
        if fused && format == Format::Fp8PerBlock {
            let problem =
                "is Fp8PerBlock, which spans rows, and so takes no residual, norm or output";
            return Err(Error::argument("to", problem));
        }
        let input_scale = self.check_input_scale(&operands, &quantized)?;
        let rows = RowParams { shape: operands.kernel_shape(), epilogue, output, quantized };
        let mut params =
            QuantizeParams { input, batch, padding, rows, input_scale, ..Zeroable::zeroed() };
        if format.is_static() && !fused && !has_row_counts {
            flatten(&mut params, dtype, &operands);
        }
        Ok(params)
    }

    /// Checks what is particular to an FP8 input. Any other input has no scale.
    fn check_input_scale(&self, operands: &Operands, to: &Quantized) -> Result<InputScale> {
        let (dtype, format) = (self.input.dtype(), self.to.format);
        let (argument, problem) = match (&self.input_scale, &self.to.global_scale) {
            (None, _) if dtype != DType::E4m3 => return Ok(InputScale::zeroed()),
            _ if dtype != DType::E4m3 => {
                ("input_scale", format!("is for an input of type e4m3, not {dtype}"))
            }
            _ if format != Format::Nvfp4 && !format.is_mx() => {
                ("input", format!("is FP8, which can become Nvfp4, Mxfp4 or Mxfp8, not {format:?}"))
            }
            (Some(scale), _) => {
                let (scale, scaling) = scale.check("input_scale", operands)?;
                return Ok(InputScale { scale, scaling, numerator: 1.0 });
            }
            (None, Some(Scales::Static(global))) if global.tensor.shape() == [1] => {
                let numerator = Code::E2M1.largest();
                return Ok(InputScale { scale: to.scale, scaling: to.scaling, numerator });
            }
            (None, _) => (
                "input_scale",
                "is missing; only Nvfp4 with one given global scale has a default".into(),
            ),
        };
        Err(Error::argument(argument, problem))
    }
}

/// Treats a contiguous tensor as one long row, so that short or ragged rows do not slow the kernel. This
/// is valid only if all elements share one scale, and nothing else depends on their row.
fn flatten(params: &mut QuantizeParams, dtype: DType, operands: &Operands) {
    let (input, codes) = (params.input, params.rows.quantized.codes);
    let (columns, len) = (operands.columns(), product(operands.shape()));
    let is_dense = |matrix: Matrix, bytes: usize| matrix.row_bytes == (columns * bytes) as u64;
    if is_dense(input, dtype.bytes()) && is_dense(codes, 1) && (1..=MAX_COLUMNS).contains(&len) {
        let aligned = input.base.address() % 16 == 0 && codes.base.address() % 8 == 0;
        params.rows.shape = operands::shape(1, len, aligned);
        (params.batch.rows, params.rows.quantized.codes.row_bytes) = (Divisor::new(1), 0);
    }
}
