//! Turns a call's views into a kernel's operands, or says why it cannot.

use bytemuck::Zeroable;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::{Quantized, Scaling};
use warpweld_kernels::row::Rows;

use super::{AllReduce, Scale};
use crate::check::{Access, Checker};
use crate::{E4m3, Element, Error, Result};

const MAX_HIDDEN: usize = 1 << 31;

/// The input and everything after it, or `None` if the call is valid and has no elements.
pub(super) fn operands<T: Element>(call: &AllReduce<'_, T>) -> Result<Option<(Matrix, Rows)>> {
    let shape @ [tokens, hidden] = call.input.shape();
    if hidden > MAX_HIDDEN {
        return Err(Error::long_rows(hidden, MAX_HIDDEN));
    }
    let mut checker = Checker::new(&call.group.device, shape);
    let input = checker.matrix::<T>("input", Some(call.input.layout), Access::Read)?;
    let (epilogue, plain) = call.epilogue.operands::<T>(&mut checker)?;
    let stores_y = call.epilogue.output.is_some() || call.fp8.is_some();
    if !stores_y && (call.epilogue.norm.is_some() || !call.epilogue.stores_z()) {
        return Err(Error::argument("output", "is missing; call `output`, `quantize_fp8` or both"));
    }
    let mut quantized = Quantized::zeroed();
    if let Some((codes, scale)) = &call.fp8 {
        let (scaling, scale, len) = match scale {
            Scale::Encode(view) => (Scaling::ENCODE, view.layout, 1),
            Scale::Decode(view) => (Scaling::DECODE, view.layout, 1),
            Scale::PerToken(view) => (Scaling::PER_TOKEN, view.layout, tokens),
        };
        quantized.codes = checker.matrix::<E4m3>("codes", Some(codes.layout), Access::Write)?;
        (quantized.scaling, quantized.scale) = (scaling, checker.words("scale", Some(scale), len)?);
    }
    // A count of tokens that saturates is far beyond any workspace, which is checked next.
    let rows = Rows { shape: checker.walked(), epilogue, plain, quantized };
    Ok((!call.input.layout.is_empty()).then_some((input, rows)))
}
