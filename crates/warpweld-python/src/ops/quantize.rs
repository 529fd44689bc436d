//! The operators that quantize, dequantize and move scales.

use pyo3::prelude::*;
use warpweld::untyped::{
    DequantizeArgs, MoveScalesArgs, QuantizeArgs, QuantizedTensorRef, ScaleMove,
};

use super::quantizer::{Quantizer, format, layout, scales, tensor_scale};
use crate::error::refuse;
use crate::operator::{self, Call, arguments};
use crate::tensor::{Input, Operand, Output};

arguments! {
    struct Quantize<'a> {
        input: Input<'a>,
        quantizer: Quantizer<'a>,
        input_encode_scale: Option<Input<'a>>,
        input_decode_scale: Option<Input<'a>>,
        row_counts: Option<Input<'a>>,
        dependent_launch: Option<bool>,
    }
}

fn quantize(call: &mut Call<'_>, given: Quantize<'_>) -> PyResult<()> {
    let mut to = None;
    given.quantizer.fill(&mut to)?;
    let to = to.ok_or_else(|| refuse("format", "is missing"))?;
    let mut args = QuantizeArgs::new(given.input.get(), to);
    args.input_scale = tensor_scale(given.input_encode_scale, given.input_decode_scale)?;
    args.row_counts = given.row_counts.map(Input::get);
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

arguments! {
    struct Dequantize<'a> {
        format: &'a str,
        codes: Input<'a>,
        out: Output<'a>,
        scales: Option<Input<'a>>,
        layout: Option<&'a str>,
        encode_scale: Option<Input<'a>>,
        decode_scale: Option<Input<'a>>,
        row_counts: Option<Input<'a>>,
        dependent_launch: Option<bool>,
    }
}

fn dequantize(call: &mut Call<'_>, given: Dequantize<'_>) -> PyResult<()> {
    let (format, layout) = (format(given.format)?, layout(given.layout)?);
    let whole = tensor_scale(given.encode_scale, given.decode_scale)?;
    let (scales, global) =
        scales((format, layout), given.scales.map(|it| it.0), whole, Operand::get)?;
    let codes = given.codes.0.bytes_as(format.codes_dtype())?.get();
    let mut from = QuantizedTensorRef::new(format, codes, scales);
    (from.layout, from.global_scale) = (layout, global);
    let mut args = DequantizeArgs::new(from, given.out.get());
    args.row_counts = given.row_counts.map(Input::get);
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

arguments! {
    struct MoveScales<'a> {
        scales: Input<'a>,
        out: Output<'a>,
        layout: &'a str,
        dependent_launch: Option<bool>,
    }
}

fn move_scales<const INTERLEAVES: bool>(
    call: &mut Call<'_>,
    given: MoveScales<'_>,
) -> PyResult<()> {
    let (from, to, layout) = (given.scales.0, given.out.0, layout(Some(given.layout))?);
    let mut args = if INTERLEAVES {
        MoveScalesArgs::new(from.get(), to.flat()?.get_mut(), ScaleMove::Interleave(layout))
    } else {
        MoveScalesArgs::new(from.flat()?.get(), to.get_mut(), ScaleMove::Deinterleave(layout))
    };
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "quantize", Quantize, quantize, &[])?;
    operator::register!(module, "dequantize", Dequantize, dequantize, &[])?;
    operator::register!(module, "interleave_scales", MoveScales, move_scales::<true>, &[])?;
    operator::register!(module, "deinterleave_scales", MoveScales, move_scales::<false>, &[])
}
