//! `warpweld run dequantize`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::untyped::{
    DequantizeArgs, QuantizedTensorRef, ScaleDirection, Scales, TensorScaleRef,
};
use warpweld::{DType, Format};

use crate::devices::options::DeviceOptions;
use crate::devices::tensor::DeviceTensor;
use crate::files::quantized::{LayoutName, QuantizedSpec};
use crate::files::{Input, Paths, file_dtype, without_ones};

/// Operands that other quantized files hold beside their codes and scales. Each is refused unless the
/// format reads it.
const UNSUPPORTED: &[&str] =
    &["global_scale", "input_scale", "multiplier", "zero_point", "smooth_scale"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// The type in which to write `x`.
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

impl From<TypeName> for DType {
    fn from(name: TypeName) -> Self {
        match name {
            TypeName::F32 => Self::F32,
            TypeName::F16 => Self::F16,
            TypeName::Bf16 => Self::Bf16,
        }
    }
}

pub fn run(devices: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let (input, mut spec) = (&files.input, QuantizedSpec::read(&files.input)?);
    let (format, shape) = (spec.format(), spec.batched()?);
    let (codes, mut scales) = (read_codes(input, &spec)?, read_scales(input, &spec)?);
    let global_scale = match format {
        Format::Nvfp4 => {
            Some(spec.read_global_scales(input)?.context("the input has no `global_scale`")?)
        }
        _ => None,
    };
    if format.is_static() {
        scales = single_scale(&scales)?.into();
    }
    input.refuse_unread(UNSUPPORTED)?;

    let (device, scales_dtype) = (devices.open_one()?, spec.scales_dtype());
    let (codes_shape, scales_len) =
        (format.codes_shape(spec.padded()?)?, scales.len() / scales_dtype.bytes());
    let codes = DeviceTensor::from_bytes(&device, spec.codes_dtype(), &codes_shape, codes)?;
    let scales = DeviceTensor::from_bytes(&device, scales_dtype, &[scales_len], &scales)?;
    let global_scale =
        global_scale.map(|scales| DeviceTensor::from_slice(&device, &scales)).transpose()?;
    let mut x = DeviceTensor::zeros(&device, arguments.dtype.into(), &shape)?;
    let stream = device.stream()?;

    // A file's `scale` holds decode scales, and its `global_scale` encode scales.
    let scales = if format.is_static() {
        Scales::Static(TensorScaleRef::new(scales.tensor()?, ScaleDirection::Decode))
    } else {
        Scales::Dynamic(scales.tensor()?)
    };
    let mut from = QuantizedTensorRef::new(format, codes.tensor()?, scales);
    from.layout = spec.layout();
    if let Some(scale) = &global_scale {
        from.global_scale = Some(TensorScaleRef::new(scale.tensor()?, ScaleDirection::Encode));
    }
    DequantizeArgs::new(from, x.tensor_mut()?).launch(&device, &stream)?;

    let x = x.download("x", &stream)?.with_shape(&spec.shape);
    files.write_outputs(&[x], HashMap::from([("operation".into(), "dequantize".into())]))
}

/// The bytes of `q`, after a check of its type and shape.
fn read_codes<'a>(input: &'a Input, spec: &QuantizedSpec) -> Result<&'a [u8]> {
    let (q, shape, dtype) = (input.required("q")?, spec.codes_shape()?, spec.codes_dtype());
    match (q.dtype, dtype) {
        // The shape of an F4 tensor counts its numbers, and not its bytes.
        (Dtype::F4, DType::E2m1x2) => {
            let (rows, bytes) = shape.split_at(shape.len() - 1);
            q.require_shape(&[rows, &[bytes[0].saturating_mul(2)]].concat())?;
        }
        // numpy has no FP8, so it stores such codes as bytes.
        (Dtype::U8, DType::E4m3) => q.require_shape(&shape)?,
        (found, _) if found == file_dtype(dtype) => q.require_shape(&shape)?,
        (found, _) => bail!("`q` has type {found}, but {} is needed", file_dtype(dtype)),
    }
    Ok(q.bytes)
}

/// The bytes of `scale` in the format's own type. The file may hold them in any float type.
fn read_scales(input: &Input, spec: &QuantizedSpec) -> Result<Vec<u8>> {
    use Dtype::{BF16, F8_E4M3, F8_E8M0, F16, F32, F64, U8};

    let (scale, shape, dtype) =
        (input.required("scale")?, spec.scales_shape()?, spec.scales_dtype());
    // `run all-reduce` keeps an axis for its ranks, even where the scales are otherwise flat.
    let [entries, ..] = spec.batched()?;
    let shape_by_rank = match spec.layout {
        _ if spec.format().is_static() => vec![spec.shape[0], 1],
        LayoutName::Linear => shape.clone(),
        _ => vec![entries, shape[0].checked_div(entries).unwrap_or(0)],
    };
    if without_ones(scale.shape) != without_ones(&shape_by_rank) {
        scale.require_shape(&shape)?;
    }
    Ok(match (scale.dtype, dtype) {
        (U8, DType::E8m0 | DType::E4m3) => scale.bytes.into(),
        (F64, DType::F32) => bytemuck::pod_collect_to_vec(&scale.floats()?),
        (F8_E4M3 | F8_E8M0 | F16 | BF16 | F32 | F64, _) => {
            scale.bytes_as(if dtype == DType::E8m0 { F8_E8M0 } else { file_dtype(dtype) })?.into()
        }
        (found, _) => bail!("`scale` has type {found}, but {} is needed", file_dtype(dtype)),
    })
}

/// The `f32` scale of a static format. `run all-reduce` repeats it for each rank.
fn single_scale(scales: &[u8]) -> Result<[u8; 4]> {
    let (copies, _) = scales.as_chunks();
    ensure!(copies.iter().all(|copy| *copy == copies[0]), "`scale` must be one value");
    Ok(copies.first().copied().unwrap_or(1f32.to_le_bytes()))
}
