//! `warpweld run quantize`.

use anyhow::{Result, anyhow, ensure};
use warpweld::DType;
use warpweld::untyped::{QuantizeArgs, ScaleDirection, TensorScaleRef};

use crate::devices::epilogue::{Epilogue, EpilogueFlags};
use crate::devices::options::DeviceOptions;
use crate::devices::quantizer::{Quantizer, QuantizerFlags, read_row_counts};
use crate::devices::tensor::DeviceTensor;
use crate::files::Paths;
use crate::files::quantized::FormatName;

const INPUT_TYPES: &[DType] = &[DType::Bf16, DType::F16, DType::F32, DType::E4m3];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// The tensor to quantize, such as a weight of a checkpoint. The default is `x`.
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The format to write. `int8` and `fp8` take their scale from the input's `multiplier`.
    #[arg(long, value_enum)]
    format: FormatName,
    #[command(flatten)]
    quantizer: QuantizerFlags,
    #[command(flatten)]
    epilogue: EpilogueFlags,
    /// The least amax that the scale of an FP8 group or block is made from. The default is the input's
    /// `group_eps`, or its `eps` if there is no norm, or else 1e-4.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
}

pub fn run(devices: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let x = files.input.required(arguments.tensor.as_deref().unwrap_or("x"));
    let x = x.map_err(|missing| anyhow!("{missing}; choose one with `--tensor NAME`"))?;
    let (input, dtype) = (&files.input, x.compute_dtype(INPUT_TYPES)?);
    let mut quantizer = Quantizer::read(input, &arguments.quantizer, arguments.format, x.shape)?;
    let (shape, is_fp8) = (quantizer.shape()?, dtype == DType::E4m3);
    // A tensor that was chosen by name has a checkpoint's other weights around it, which are no operands.
    let is_alone = arguments.tensor.is_none();
    ensure!(is_alone || !arguments.epilogue.are_given(), "`--tensor` takes no epilogue");
    let steps = || Epilogue::read(input, (&arguments.epilogue, None), dtype, [x.shape, &shape]);
    let epilogue = is_alone.then(steps).transpose()?;
    let has_norm = epilogue.as_ref().is_some_and(Epilogue::has_norm);
    quantizer.eps = match arguments.eps.or(quantizer.eps) {
        None if quantizer.format().is_grouped() && !has_norm => input.number("eps")?,
        given => given,
    };
    let input_scale = if is_fp8 { input.scale("input_scale")? } else { None };
    let row_counts = read_row_counts(input, x.shape, shape)?;

    let mut unsupported = quantizer.unsupported();
    if is_alone {
        unsupported.extend(Epilogue::DEPENDENT.iter().chain(&["input_scale"]));
    }
    unsupported.extend((is_fp8 && input_scale.is_none()).then_some("scale"));
    input.refuse_unread(&unsupported)?;

    let device = &devices.open_one()?;
    let (mut buffers, stream) = (quantizer.upload(device)?, device.stream()?);
    let mut steps = epilogue.map(|it| it.upload(device)).transpose()?;
    let values = DeviceTensor::upload(device, x, dtype, &shape)?;
    let input_scale = input_scale.map(|it| DeviceTensor::from_slice(device, &[it])).transpose()?;
    let row_counts = row_counts.map(|it| DeviceTensor::from_slice(device, &it)).transpose()?;
    let mut args = QuantizeArgs::new(values.tensor()?, buffers.tensor_mut()?);
    if let Some(steps) = &mut steps {
        args.epilogue = steps.args()?;
    }
    args.row_counts = row_counts.as_ref().map(DeviceTensor::tensor).transpose()?;
    if let Some(scale) = &input_scale {
        args.input_scale = Some(TensorScaleRef::new(scale.tensor()?, ScaleDirection::Decode));
    }
    args.launch(device, &stream)?;
    let mut outputs = buffers.download(&stream)?;
    if let Some(steps) = &steps {
        outputs.extend(steps.download_z(&stream)?.map(|z| z.with_shape(x.shape)));
    }
    files.write_outputs(&outputs, quantizer.metadata())
}
