//! The launch that copies scales between the linear layout and another.

use warpweld_kernels::quantizers::MoveScalesParams;
use warpweld_kernels::table::scales;

use crate::device::{Device, StreamRef, Uses};
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::ops::quantize::args::{MoveScalesArgs, ScaleMove};
use crate::ops::quantize::heuristics;
use crate::ops::quantize::layout::{ScaleLayout, ScaleStorage};
use crate::ops::quantize::row_counts::check_batch;
use crate::ops::quantize::shape::batched;
use crate::tensor::{TensorRef, product};

impl MoveScalesArgs<'_> {
    /// Checks the call and enqueues one kernel. After [`prepare_format`](crate::untyped::prepare_format)
    /// it neither allocates nor waits, so a CUDA graph can capture it.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.enqueue(device, stream.into())
    }

    fn enqueue(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let (linear, interleaved, layout) = match self.direction {
            ScaleMove::Interleave(layout) => (&self.from, &self.to.0, layout),
            ScaleMove::Deinterleave(layout) => (&self.to.0, &self.from, layout),
        };
        let (dtype, scale_bytes) = (linear.dtype(), linear.dtype().bytes());
        check_scale_bytes(scale_bytes)?;
        let operands = Operands::new(uses, "linear", linear.shape())?;
        let batch = check_batch(device, &operands, None)?;
        let extent @ [_, data_rows, columns] = batched(linear.shape());
        let check = |name, tensor: &TensorRef, layout| -> Result<_> {
            let storage = ScaleStorage { layout, extent, scale_bytes, data_rows, block_rows: 1 };
            operands.tensor(name, tensor, dtype, &[storage.len()?])?;
            Ok((storage.grid(name, tensor.address())?, storage))
        };
        let linear = check("linear", &flattened(linear)?, ScaleLayout::Linear)?;
        let interleaved = check("interleaved", interleaved, layout)?;
        if extent.contains(&0) {
            return Ok(());
        }
        let ((from, _), (to, written)) = match self.direction {
            ScaleMove::Interleave(_) => (linear, interleaved),
            ScaleMove::Deinterleave(_) => (interleaved, linear),
        };
        let mut padding = written.padding(columns, false);
        let quads = operands.rows() as u32 * padding.row_quads.value();
        let mut config = heuristics::move_scales(quads, &mut padding);
        config.dependent = self.dependent_launch;
        let params = MoveScalesParams { from, to, batch, padding, quads, unused: 0 };
        // SAFETY: each tensor has the length that its layout needs for `extent`, and the grid has one
        // thread for each quad of scales.
        unsafe { device.launch(stream, &scales::relayout, config, &params) }
    }
}

/// Refuses scales of a size that the kernel cannot copy.
pub(crate) fn check_scale_bytes(bytes: usize) -> Result<()> {
    if matches!(bytes, 1 | 4) {
        return Ok(());
    }
    Err(Error::argument("linear", format!("has elements of {bytes} bytes, but scales have 1 or 4")))
}

/// The linear scales on one axis. They must be contiguous.
fn flattened<'a>(linear: &TensorRef<'a>) -> Result<TensorRef<'a>> {
    let (shape, strides) = (linear.shape(), linear.strides());
    let (len, dense_stride) = (product(shape), |axis: usize| product(&shape[axis + 1..]));
    let has_gap = |axis: usize| shape[axis] > 1 && strides[axis] != dense_stride(axis);
    if len > 0 && (0..shape.len()).any(has_gap) {
        let dense = Vec::from_iter((0..shape.len()).map(dense_stride));
        let problem = format!("has strides {strides:?}, but must be contiguous: {dense:?}");
        return Err(Error::layout("linear", problem));
    }
    linear.reshape(&[len])
}
