//! `warpweld run activation`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use warpweld::untyped::ActivationArgs;
use warpweld::{Activation, DType};

use crate::devices::options::DeviceOptions;
use crate::devices::quantizer::{Quantizer, QuantizerBuffers, QuantizerFlags, read_row_counts};
use crate::devices::tensor::DeviceTensor;
use crate::files::quantized::{FormatName, batched};
use crate::files::{Input, Paths, Tensor, Value};

const INPUT_TYPES: &[DType] = &[DType::Bf16, DType::F16, DType::F32];
/// The operands of the activations and of their neighbours. Each is refused if the call has no use for it.
const OPERANDS: &[&str] = &[
    "up",
    "z",
    "bias",
    "input_bias",
    "gate_factor",
    "alpha",
    "limit",
    "gamma",
    "residual",
    "clamp",
    "input_scale",
    "beta",
    "branch",
    "sum_scale",
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// The function. The default is the input's parameter `activation`.
    #[arg(long, value_enum, value_name = "NAME")]
    activation: Option<Name>,
    /// Writes the result in this format, as `q` and `scale`, in place of `y`.
    #[arg(long, value_enum, value_name = "FORMAT")]
    quant: Option<FormatName>,
    #[command(flatten)]
    quantizer: QuantizerFlags,
}

/// An [`Activation`], as the flag and the parameter name it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Name {
    Swiglu,
    ClampedSwiglu,
    GegluTanh,
    GegluErf,
    SigmoidGate,
    GeluTanh,
    GeluErf,
    Relu2,
}

fn read_activation(input: &Input, flag: Option<Name>) -> Result<Activation> {
    let parse = |value: &Value| Name::from_str(&value.text()?.replace('_', "-"), true).ok();
    let named = input.parameter("activation", "a name that `--activation` takes", parse)?;
    ensure!(
        flag.zip(named).is_none_or(|(flag, named)| flag == named),
        "`--activation` differs from the input's `activation`; drop it, or give `--ignore activation`"
    );
    Ok(match flag.or(named).context("the input has no `activation`; give `--activation NAME`")? {
        Name::Swiglu => Activation::SwiGlu,
        Name::ClampedSwiglu => Activation::ClampedSwiGlu {
            alpha: input.number("alpha")?.unwrap_or(1.702),
            limit: input.number("limit")?.unwrap_or(7.0),
        },
        Name::GegluTanh => Activation::GeGluTanh,
        Name::GegluErf => Activation::GeGluErf,
        Name::SigmoidGate => Activation::SigmoidGate,
        Name::GeluTanh => Activation::GeluTanh,
        Name::GeluErf => Activation::GeluErf,
        Name::Relu2 => Activation::ReluSquared,
    })
}

pub fn run(devices: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let input = &files.input;
    let (x, activation) = (input.required("x")?, read_activation(input, arguments.activation)?);
    let (dtype, x_shape @ [entries, rows, columns]) =
        (x.compute_dtype(INPUT_TYPES)?, batched(x.shape)?);
    // The library refuses these where the activation has no use for them.
    let (up, bias) = (input.tensor("up"), input.tensor("bias"));
    let gate_factor = input.number("gate_factor")?;
    let width = if activation.is_gated() && up.is_none() { columns / 2 } else { columns };
    up.map(|up| up.require_shape(x.shape)).transpose()?;
    bias.map(|bias| bias.require_shape(&[width])).transpose()?;
    let y_shape = [&x.shape[..x.shape.len() - 1], &[width]].concat();
    let quantizer = arguments.quantizer.read(input, arguments.quant, &y_shape)?;
    let row_counts = read_row_counts(input, x.shape, x_shape)?;
    let unsupported = quantizer.as_ref().map(Quantizer::unsupported).unwrap_or_default();
    input.refuse_unread(&[OPERANDS, &unsupported].concat())?;

    let device = &devices.open_one()?;
    let upload =
        |tensor: Tensor, shape: &[usize]| DeviceTensor::upload(device, tensor, dtype, shape);
    let (x, stream) = (upload(x, &x_shape)?, device.stream()?);
    let up = up.map(|up| upload(up, &x_shape)).transpose()?;
    let bias = bias.map(|bias| upload(bias, &[width])).transpose()?;
    let row_counts = row_counts.map(|it| DeviceTensor::from_slice(device, &it)).transpose()?;
    let mut quantized = quantizer.as_ref().map(|it| it.upload(device)).transpose()?;
    let plain = || DeviceTensor::zeros(device, dtype, &[entries, rows, width]);
    let mut y = quantized.is_none().then(plain).transpose()?;

    let mut args = ActivationArgs::new(activation, x.tensor()?);
    args.up = up.as_ref().map(DeviceTensor::tensor).transpose()?;
    args.gate_factor = gate_factor;
    args.bias = bias.as_ref().map(DeviceTensor::tensor).transpose()?;
    args.row_counts = row_counts.as_ref().map(DeviceTensor::tensor).transpose()?;
    args.output = y.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
    args.to = quantized.as_mut().map(QuantizerBuffers::tensor_mut).transpose()?;
    args.launch(device, &stream)?;

    let mut outputs = quantized.map(|it| it.download(&stream)).transpose()?.unwrap_or_default();
    if let Some(y) = y {
        outputs.push(y.download("y", &stream)?.with_shape(&y_shape));
    }
    files.write_outputs(&outputs, quantizer.map_or_else(HashMap::new, |it| it.metadata()))
}
