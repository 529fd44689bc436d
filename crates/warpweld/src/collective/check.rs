//! Turns a call's views into a kernel's operands, or says why it cannot.

use bytemuck::Zeroable;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::Rows;

use super::AllReduce;
use crate::check::{Access, Checker};
use crate::{Element, Error, Result};

const MAX_HIDDEN: usize = 1 << 31;

/// The input and everything after it, or `None` if the call is valid and has no elements.
pub(super) fn operands<T: Element>(call: &AllReduce<'_, T>) -> Result<Option<(Matrix, Rows)>> {
    let shape @ [_, hidden] = call.input.shape();
    if hidden > MAX_HIDDEN {
        return Err(Error::long_rows(hidden, MAX_HIDDEN));
    }
    let mut checker = Checker::new(&call.group.device, shape);
    let input = checker.matrix::<T>("input", Some(call.input.layout), Access::Read)?;
    let (epilogue, plain) = call.epilogue.operands::<T>(&mut checker)?;
    let stores_y = call.epilogue.output.is_some() || call.quantized.is_some();
    if !stores_y && (call.epilogue.norm.is_some() || !call.epilogue.stores_z()) {
        return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
    }
    let quantized = match &call.quantized {
        Some(to) => to.for_all_reduce(&mut checker)?,
        None => Zeroable::zeroed(),
    };
    // A count of tokens that saturates is far beyond any workspace, which is checked next.
    let rows = Rows { shape: checker.walked(), epilogue, plain, quantized };
    Ok((!call.input.layout.is_empty()).then_some((input, rows)))
}
