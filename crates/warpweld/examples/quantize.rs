//! Quantizes activations to NVFP4, with scales in the layout that Blackwell's GEMMs read, and
//! dequantizes them again.

mod common;

use warpweld::{E2m1x2, E4m3, EncodeScale, Format, Quantized, QuantizedMut, ScaleLayout, bf16};

fn main() -> warpweld::Result<()> {
    let device = common::devices(1)?.remove(0);
    let (shape @ [tokens, hidden], layout) = ([4, 256], ScaleLayout::Tiles128x4);
    let values = Vec::from_iter((0..tokens * hidden).map(|at| bf16::from_f32((at as f32).sin())));
    let (stream, x) = (device.stream()?, device.upload(&values)?);

    let codes_shape = Format::Nvfp4.codes_shape(shape)?;
    let scales_len = Format::Nvfp4.scales_len(layout, shape)?;
    let mut codes = device.zeros::<E2m1x2>(codes_shape.iter().product())?;
    let mut scales = device.zeros::<E4m3>(scales_len)?;
    let mut global = device.zeros::<EncodeScale>(1)?;
    let to = QuantizedMut::nvfp4(codes.view_mut(codes_shape)?, scales.view_mut([scales_len])?)
        .layout(layout)
        .compute_global_scale(global.view_mut([1])?);
    device.quantize(x.view(shape)?, to).launch(&stream)?;

    let mut decoded = device.zeros::<f32>(values.len())?;
    let from = Quantized::nvfp4(codes.view(codes_shape)?, scales.view([scales_len])?)
        .layout(layout)
        .global_scale(global.view([1])?);
    device.dequantize(from, decoded.view_mut(shape)?).launch(&stream)?;

    let errors =
        decoded.read(&stream)?.into_iter().zip(values).map(|(y, x)| (y - x.to_f32()).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap_or_default();
    println!("NVFP4 of {shape:?} values within ±1: the largest error is {worst:.3}");
    // The widest gap between codes, from 4 to 6, is a third of a block's amax. A value is at most half
    // of that from a code.
    assert!(worst < 0.17);
    Ok(())
}
