//! `warpweld run dequantize`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{DecodeScale, Element, EncodeScale, Quantized, View, bf16, f16};

use super::quantized;
use super::stored::{FormatName, Part, Stored};
use crate::devices::Choice;
use crate::tensors::{self, Input, Tensor};

#[derive(clap::Args)]
pub struct Arguments {
    /// What `run quantize` wrote.
    input: PathBuf,
    /// Receives `x`.
    #[arg(short, long)]
    output: PathBuf,
    /// The type of `x`.
    #[arg(long, value_enum, default_value_t = TypeName::F32)]
    dtype: TypeName,
}

#[derive(Clone, Copy, ValueEnum)]
enum TypeName {
    F32,
    F16,
    Bf16,
}

pub fn run(choice: &Choice, arguments: &Arguments) -> Result<()> {
    let input = Input::read(&arguments.input)?;
    let stored = Stored::read(&input)?;
    let (dtype, bytes) = match arguments.dtype {
        TypeName::F32 => (Dtype::F32, decode::<f32>(choice, &input, &stored)?),
        TypeName::F16 => (Dtype::F16, decode::<f16>(choice, &input, &stored)?),
        TypeName::Bf16 => (Dtype::BF16, decode::<bf16>(choice, &input, &stored)?),
    };
    let x = Tensor { name: "x", dtype, shape: &stored.shape, bytes: &bytes };
    tensors::write(
        &arguments.output,
        &[x],
        HashMap::from([("operation".into(), "dequantize".into())]),
    )
}

fn decode<T: Element>(choice: &Choice, input: &Input, stored: &Stored) -> Result<Vec<u8>> {
    let part = |name, (dtype, shape): Part| input.required(name)?.values::<u8>(dtype, &shape);
    let (codes, scales) = (part("q", stored.codes()?)?, part("scale", stored.scales()?)?);
    let nvfp4 = stored.format == FormatName::Nvfp4;
    let global = if nvfp4 { input.required("global_scale")?.positive()? } else { 1.0 };
    let scale = if stored.is_static() { input.required("scale")?.scalar()? } else { 1.0 };

    let (device, shape) = (choice.open_one()?, stored.batched()?);
    let (codes, scales) = (device.upload(&codes)?, device.upload(&scales)?);
    let (global, scale) =
        (device.upload(&[EncodeScale(global)])?, device.upload(&[DecodeScale(scale)])?);
    let len = shape.into_iter().fold(1, usize::saturating_mul);
    let (mut x, stream) = (device.zeros::<T>(len)?, device.stream()?);
    // SAFETY: both parts were checked against their shapes, and reading `x` waits for the work.
    let mut from = unsafe {
        quantized!(Quantized, View, stored, stored.batched()?, codes, scales, scale.view([1])?)
    };
    if nvfp4 {
        from = from.global_scale(global.view([1])?);
    }
    device.dequantize(from, x.view_mut(shape)?).launch(&stream)?;
    Ok(bytemuck::cast_slice(&x.read(&stream)?).into())
}
