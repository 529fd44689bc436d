//! `warpweld run dequantize`.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{DecodeScale, Element, EncodeScale, Quantized, View, bf16, f16};

use super::quantized;
use crate::devices::options::DeviceOptions;
use crate::files::quantized::{FormatName, LayoutName, QuantizedSpec};
use crate::files::{Input, Paths, Tensor, without_ones};

/// What other quantized files hold beside their codes and scales.
const UNSUPPORTED: &[&str] =
    &["global_scale", "input_scale", "multiplier", "zero_point", "smooth_scale"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// The type of `x`.
    #[arg(long, value_enum, default_value_t = TypeName::F32)]
    dtype: TypeName,
}

#[derive(Clone, Copy, ValueEnum)]
enum TypeName {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
}

pub fn run(choice: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let (input, stored) = (&files.input, QuantizedSpec::read(&files.input)?);
    let (dtype, bytes) = match arguments.dtype {
        TypeName::F32 => (Dtype::F32, decode::<f32>(choice, input, &stored)?),
        TypeName::F16 => (Dtype::F16, decode::<f16>(choice, input, &stored)?),
        TypeName::Bf16 => (Dtype::BF16, decode::<bf16>(choice, input, &stored)?),
    };
    let x = Tensor { name: "x", dtype, shape: &stored.shape, bytes: &bytes };
    files.write(&[x], HashMap::from([("operation".into(), "dequantize".into())]))
}

fn codes<'a>(input: &'a Input, stored: &QuantizedSpec) -> Result<&'a [u8]> {
    let (q, (dtype, shape)) = (input.required("q")?, stored.codes()?);
    match (q.dtype, dtype) {
        // safetensors counts the elements of FP4, and not its bytes.
        (Dtype::F4, Dtype::U8) => q.require_shape(&stored.shape)?,
        // numpy has no FP8, and keeps its bytes.
        (found, _) if found == dtype || (found, dtype) == (Dtype::U8, Dtype::F8_E4M3) => {
            q.require_shape(&shape)?;
        }
        (found, _) => bail!("`q` has type {found}, but {dtype} is needed"),
    }
    Ok(q.bytes)
}

/// The bytes that the kernel takes, from scales of any float type.
fn scales(input: &Input, stored: &QuantizedSpec) -> Result<Vec<u8>> {
    let (scale, (dtype, shape)) = (input.required("scale")?, stored.scales()?);
    // `run all-reduce` keeps an axis for its ranks, also where scales are flat.
    let entries = stored.batched()?[0];
    let by_rank = match stored.layout {
        _ if stored.is_static() => vec![stored.shape[0], 1],
        LayoutName::Linear => shape.clone(),
        _ => vec![entries, shape[0].checked_div(entries).unwrap_or(0)],
    };
    if without_ones(scale.shape) != without_ones(&by_rank) {
        scale.require_shape(&shape)?;
    }
    use Dtype::{BF16, F8_E4M3, F8_E8M0, F16, F32, F64, U8};
    Ok(match (scale.dtype, dtype) {
        (U8, U8 | F8_E4M3) => scale.bytes.into(),
        (F64, F32) => bytemuck::pod_collect_to_vec(&scale.floats()?),
        (F8_E4M3 | F8_E8M0 | F16 | BF16 | F32 | F64, _) => {
            scale.bytes_as(if dtype == U8 { F8_E8M0 } else { dtype })?.into()
        }
        (found, _) => bail!("`scale` has type {found}, but {dtype} is needed"),
    })
}

fn decode<T: Element>(
    choice: &DeviceOptions,
    input: &Input,
    stored: &QuantizedSpec,
) -> Result<Vec<u8>> {
    let (codes, scales) = (codes(input, stored)?, scales(input, stored)?);
    let nvfp4 = stored.format == FormatName::Nvfp4;
    let global = if nvfp4 { input.required_scale("global_scale")? } else { 1.0 };
    let mut scale = 1.0;
    if stored.is_static() {
        let (each, _) = scales.as_chunks();
        ensure!(each.iter().all(|bytes| *bytes == each[0]), "`scale` must be one value");
        scale = each.first().copied().map_or(scale, f32::from_le_bytes);
    }
    input.refuse_unread(UNSUPPORTED)?;

    let (device, shape) = (choice.open_one()?, stored.batched()?);
    let (codes, scales) = (device.upload(codes)?, device.upload(&scales)?);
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
