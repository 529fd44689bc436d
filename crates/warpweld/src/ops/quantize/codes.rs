//! Checks a tensor's codes, whose rows are as long as the values' or are padded to whole blocks.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::RowPadding;
use warpweld_simt::global::DevPtr;

use super::format::Format;
use super::shape::{MAX_COLUMNS, MAX_COUNT, too_large};
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::{MAX_AXES, TensorRef};

const NAME: &str = "codes";
const WORD_BYTES: usize = 4;

/// The codes of a quantized tensor, checked.
pub(super) struct Codes {
    pub matrix: Matrix,
    /// The elements in a row, with its padding. The scales cover all of them.
    pub columns: usize,
    /// The bytes of a row that hold values.
    value_bytes: usize,
    /// The bytes of a row that follow those.
    padding_bytes: usize,
}

impl Codes {
    #[inline]
    pub fn check(
        format: Format,
        codes: &TensorRef,
        access: Access,
        operands: &mut Operands,
    ) -> Result<Self> {
        let (dtype, per_byte) = (format.codes_dtype(), format.codes_per_byte());
        let (columns, axes) = (operands.columns(), operands.shape().len());
        let value_bytes = columns.div_ceil(per_byte);
        let row_bytes = codes.shape().last().copied().unwrap_or_default();
        let is_wider = codes.shape().len() == axes && row_bytes > value_bytes && columns > 0;
        let Some([_, width]) = format.block().filter(|_| is_wider) else {
            let matrix = operands.packed(NAME, codes, dtype, per_byte, access)?;
            return Ok(Self { matrix, columns, value_bytes, padding_bytes: 0 });
        };

        let padded = row_bytes.saturating_mul(per_byte);
        if !padded.is_multiple_of(width) || padded > MAX_COLUMNS {
            let block_bytes = width / per_byte;
            let problem = format!(
                "has rows of {row_bytes} bytes, but {columns} elements of {format:?} need {value_bytes}, \
                 or padding to whole blocks of {block_bytes}, such as {}",
                value_bytes.next_multiple_of(block_bytes)
            );
            return Err(Error::argument(NAME, problem));
        }
        let mut shape = [row_bytes; MAX_AXES];
        shape[..axes - 1].copy_from_slice(&operands.shape()[..axes - 1]);
        operands.tensor(NAME, codes, dtype, &shape[..axes])?;
        let values = codes.narrow(axes - 1, 0..value_bytes)?;
        let matrix = operands.packed(NAME, &values, dtype, per_byte, access)?;
        if access == Access::Write && operands.rows() > 1 && matrix.row_bytes < row_bytes as u64 {
            let stride = matrix.row_bytes;
            let problem =
                format!("has a row stride of {stride}, so its rows of {row_bytes} overlap");
            return Err(Error::layout(NAME, problem));
        }
        Ok(Self { matrix, columns: padded, value_bytes, padding_bytes: row_bytes - value_bytes })
    }

    /// What a quantizer fills in for each of its `rows`. `global_scales` is null, unless some of those rows
    /// may be unused and each has a computed one.
    #[inline]
    pub fn row_padding(&self, rows: usize, global_scales: DevPtr<u32>) -> Result<RowPadding> {
        if self.padding_bytes == 0 && global_scales.is_null() {
            return Ok(RowPadding::zeroed());
        }
        let codes = match self.padding_bytes {
            0 => Matrix::zeroed(),
            _ => self.matrix.shifted(0, self.value_bytes),
        };
        let offsets = codes.base.address() | codes.row_bytes | self.padding_bytes as u64;
        let piece_bytes = if offsets.is_multiple_of(WORD_BYTES as u64) { WORD_BYTES } else { 1 };
        let row_pieces = (self.padding_bytes / piece_bytes).max(1);
        let pieces = rows.max(1).saturating_mul(row_pieces);
        if pieces > MAX_COUNT {
            return Err(too_large(NAME, pieces, "bytes or words of padding"));
        }
        Ok(RowPadding {
            codes,
            global_scales,
            pieces: (rows * row_pieces) as u32,
            row_pieces: Divisor::new(row_pieces as u32),
            piece_bytes: piece_bytes as u32,
            unused: 0,
        })
    }
}
