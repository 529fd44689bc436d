//! Checks NVFP4's global scales, whose number says whether each serves the tensor, an entry or a row.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::quant::{Quantized, Scaling};

use super::quantized::TensorScaleRef;
use super::shape::{MAX_COUNT, batched, too_large};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::tensor::TensorRef;

const NAME: &str = "global_scale";
/// The longest row that stays in the registers of one CTA.
const RESIDENT_COLUMNS: usize = 1 << 14;

/// Which kinds of kernel a call has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowAccess {
    RowsOrTiles,
    /// This is so for an all-reduce.
    OnlyRows,
    /// This is so for an FP8 input.
    OnlyTiles,
}

/// Checks global scales that the call only reads.
pub(super) fn check_given(
    scales: &TensorScaleRef,
    operands: &Operands,
    quantized: &mut Quantized,
) -> Result<()> {
    quantized.scaling = scales.direction.scaling();
    check(&scales.tensor, operands, quantized).map(drop)
}

/// Checks global scales that the call computes. Those of rows come from the kernel that quantizes. The
/// others need a pass of their own over the values.
pub(super) fn check_computed(
    scales: &TensorRef,
    operands: &Operands,
    access: RowAccess,
    quantized: &mut Quantized,
) -> Result<()> {
    let count = check(scales, operands, quantized)?;
    let [entries, _, columns] = batched(operands.shape());
    let by_rows = count == operands.rows() && columns > 0;
    // If each entry is one row, either way gives the same scales. A long row needs more than one CTA.
    let by_entries = count == 1 || count == entries;
    let takes_rows = match access {
        RowAccess::RowsOrTiles => !by_entries || columns <= RESIDENT_COLUMNS,
        RowAccess::OnlyRows => true,
        RowAccess::OnlyTiles => false,
    };
    if by_rows && takes_rows {
        (quantized.scaling, quantized.computes_global_scales) = (Scaling::PER_TOKEN, 1);
        quantized.scale_rows = Divisor::NONE;
        return Ok(());
    }
    if by_rows && !by_entries {
        let problem = "cannot be computed for each row of an FP8 input; dequantize it first";
        return Err(Error::argument(NAME, problem));
    }
    quantized.scaling = Scaling::ENCODE;
    Ok(())
}

/// Tells the kernel where the scales are, and which rows share one. Returns their number.
fn check(scales: &TensorRef, operands: &Operands, quantized: &mut Quantized) -> Result<usize> {
    let ([entries, entry_rows, _], rows) = (batched(operands.shape()), operands.rows());
    let (count, scale_rows) = match *scales.shape() {
        [1] => (1, 0),
        [count] if count == entries => (count, entry_rows),
        [count] if count == rows => (count, 1),
        ref shape => {
            let problem = format!(
                "has shape {shape:?}, but needs [1] for the tensor, [{entries}] for each entry of the \
                 batch, or [{rows}] for each row"
            );
            return Err(Error::argument(NAME, problem));
        }
    };
    if count > MAX_COUNT {
        return Err(too_large(NAME, count, "scales"));
    }
    quantized.scale = operands.words(NAME, Some(scales), DType::F32, count)?;
    if scale_rows > 0 {
        quantized.scale_rows = Divisor::new(scale_rows.min(MAX_COUNT) as u32);
    }
    Ok(count)
}
