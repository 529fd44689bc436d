//! Checks a tensor whose entries need not follow each other, such as the heads inside a qkv row.

use warpweld_kernels::matrix::Matrix;
use warpweld_simt::global::Line;

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::TensorRef;

/// Checks a matrix of the call's shape, whose rows have one stride and whose entries may have another.
///
/// Returns the matrix with its *gap*: what each entry adds, modulo 2^64, to the addresses that the row
/// stride alone would give.
pub(crate) fn check_heads(
    operands: &mut Operands,
    name: &'static str,
    tensor: &TensorRef,
    dtype: DType,
    access: Access,
) -> Result<(Matrix, u64)> {
    let (shape, strides) = (tensor.shape(), tensor.strides());
    let (&[ref entries @ .., rows, _], &[.., row_stride, _]) = (shape, strides) else {
        return Ok((operands.matrix(name, Some(tensor), dtype, access)?, 0));
    };
    let mut axes = (0..entries.len()).rev().filter(|&axis| shape[axis] > 1);
    let Some(mut below) = axes.next().filter(|_| rows > 1 && !shape.contains(&0)) else {
        return Ok((operands.matrix(name, Some(tensor), dtype, access)?, 0));
    };
    operands.tensor(name, tensor, dtype, operands.shape())?;
    let entry_stride = strides[below];
    for axis in axes {
        let needed = strides[below].saturating_mul(shape[below]);
        if strides[axis] != needed {
            let problem = format!(
                "has strides {strides:?}, but that of axis {axis} must be {needed}, so that all \
                 entries are equally far apart"
            );
            return Err(Error::layout(name, problem));
        }
        below = axis;
    }
    if access == Access::Write && tensor.padded_layout().may_overlap() {
        let problem =
            format!("has strides {strides:?}, so its rows may overlap; make it contiguous");
        return Err(Error::layout(name, problem));
    }
    let [row_bytes, entry_bytes] = [row_stride, entry_stride].map(|stride| stride * dtype.bytes());
    // An entry must be as aligned as a row.
    operands.strided(tensor.address(), entry_bytes, size_of::<Line>());
    let matrix = operands.strided(tensor.address(), row_bytes, size_of::<Line>());
    Ok((matrix, (entry_bytes as u64).wrapping_sub(matrix.row_bytes.wrapping_mul(rows as u64))))
}
