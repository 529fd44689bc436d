//! `warpweld run quantize`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::untyped::{QuantizeArgs, ScaleDirection, TensorScaleRef};
use warpweld::{DType, Device, Format, ScaleRule};

use crate::devices::options::DeviceOptions;
use crate::devices::quantized::QuantizedBuffers;
use crate::devices::tensor::DeviceTensor;
use crate::files::quantized::{FormatName, LayoutName, QuantizedSpec};
use crate::files::{Input, Output, Paths, Tensor, Value};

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
    /// The order in which block scales are stored.
    #[arg(long, value_enum, default_value_t = LayoutName::Linear)]
    layout: LayoutName,
    /// How an MX format rounds its scales. The default is `up`.
    #[arg(long, value_enum)]
    rule: Option<RuleName>,
    /// Keeps per-token FP8 scales from going below 1/229376.
    #[arg(long)]
    min_scale: bool,
    /// Rounds the scales of FP8 groups or blocks up to powers of two.
    #[arg(long)]
    ue8m0: bool,
    /// The least amax that the scale of an FP8 group or block is made from. The default is the input's
    /// `eps`, or else 1e-4.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
    /// Also writes each row's sum, for a per-token format.
    #[arg(long)]
    sum: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum RuleName {
    Up,
    Floor,
    Even,
    Ceil,
}

impl From<RuleName> for ScaleRule {
    fn from(name: RuleName) -> Self {
        match name {
            RuleName::Up => Self::Up,
            RuleName::Floor => Self::Floor,
            RuleName::Even => Self::Even,
            RuleName::Ceil => Self::Ceil,
        }
    }
}

pub fn run(devices: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let x = files.input.required(arguments.tensor.as_deref().unwrap_or("x"));
    let x = x.map_err(|missing| anyhow!("{missing}; choose one with `--tensor NAME`"))?;
    let spec =
        QuantizedSpec { format: arguments.format, layout: arguments.layout, shape: x.shape.into() };
    arguments.check_flags(&spec)?;
    let device = devices.open_one()?;
    let job = Job::read(&files.input, arguments, x, &spec)?;
    files.write_outputs(&job.run(&device)?, spec.metadata())
}

impl Arguments {
    /// Refuses flags that do not fit the format or the layout.
    fn check_flags(&self, spec: &QuantizedSpec) -> Result<()> {
        let format = spec.format();
        ensure!(
            self.ue8m0 || !(format.is_grouped() && spec.scales_dtype() == DType::E8m0),
            "this layout holds scales as bytes, so it needs `--ue8m0`"
        );
        ensure!(format.is_grouped() || !self.ue8m0, "`--ue8m0` is for fp8-group and fp8-block");
        ensure!(
            format.is_per_token() || !(self.sum || self.min_scale),
            "`--sum` and `--min-scale` are for the per-token formats"
        );
        Ok(())
    }
}

/// The operands of one call, as the flags and the input file give them.
struct Job<'a> {
    arguments: &'a Arguments,
    spec: &'a QuantizedSpec,
    x: Tensor<'a>,
    dtype: DType,
    /// The encode scale of a static format, or NVFP4's global scale.
    multiplier: Option<f32>,
    /// The decode scale of an FP8 `x`.
    input_scale: Option<f32>,
    clamp: Option<[f32; 2]>,
    eps: Option<f32>,
    row_counts: Option<Vec<i32>>,
}

impl<'a> Job<'a> {
    /// Reads only the operands that the format uses, so that any other is refused or listed.
    fn read(
        input: &Input,
        arguments: &'a Arguments,
        x: Tensor<'a>,
        spec: &'a QuantizedSpec,
    ) -> Result<Self> {
        let (dtype, format, batched) =
            (x.compute_dtype(INPUT_TYPES)?, spec.format(), spec.batched()?);
        let job = Self {
            arguments,
            spec,
            x,
            dtype,
            multiplier: match format {
                Format::Nvfp4 => input.scale("global_scale")?,
                _ if format.is_static() => {
                    Some(input.required_scale("multiplier").context("a static format")?)
                }
                _ => None,
            },
            input_scale: if dtype == DType::E4m3 { input.scale("input_scale")? } else { None },
            clamp: if format.is_per_token() { input.bounds("clamp")? } else { None },
            eps: match arguments.eps {
                None if format.is_grouped() => input.number("eps")?,
                given => given,
            },
            row_counts: read_row_counts(input, x.shape, batched)?,
        };
        job.refuse_unread(input).map(|()| job)
    }

    fn refuse_unread(&self, input: &Input) -> Result<()> {
        let (arguments, format) = (self.arguments, self.spec.format());
        if let Some([_, width]) = format.block() {
            for name in ["block_size", "group_size"] {
                let is_width = |value: &Value| {
                    (value.items(Value::count)?.last() == Some(&width)).then_some(())
                };
                input.parameter(name, &format!("{width}, which this format has"), is_width)?;
            }
        }
        // A tensor that was chosen by name has a checkpoint's other weights around it.
        let is_alone = arguments.tensor.is_none();
        let unsupported = [
            (&["clamp", "zero_point", "smooth_scale"][..], true),
            (&["gamma", "beta", "residual", "input_scale"], is_alone),
            (&["scale"], self.dtype == DType::E4m3 && self.input_scale.is_none()),
            (&["rule"], format.is_mx() && arguments.rule.is_none()),
            (&["ue8m0"], format.is_grouped() && !arguments.ue8m0),
            (&["min_scale"], format.is_per_token() && !arguments.min_scale),
        ];
        let names = unsupported.into_iter().filter(|(_, applies)| *applies);
        input.refuse_unread(&names.flat_map(|(names, _)| names).copied().collect::<Vec<_>>())
    }

    fn run(&self, device: &Device) -> Result<Vec<Output>> {
        let (arguments, spec) = (self.arguments, self.spec);
        let (codes_shape, scales_shape) = (spec.codes_shape()?, spec.scales_shape()?);
        let shape @ [entries, rows, _] = spec.batched()?;
        let mut quantized = QuantizedBuffers::new(device, spec, &shape, self.multiplier)?;
        let x = DeviceTensor::upload(device, self.x, self.dtype, &shape)?;
        let floats = |values: &[f32]| DeviceTensor::from_slice(device, values);
        let input_scale = self.input_scale.map(|scale| floats(&[scale])).transpose()?;
        let clamp = self.clamp.map(|bounds| floats(&bounds)).transpose()?;
        let row_counts = self.row_counts.as_ref();
        let row_counts =
            row_counts.map(|counts| DeviceTensor::from_slice(device, counts)).transpose()?;
        let new_sums = || DeviceTensor::zeros(device, DType::F32, &[entries * rows]);
        let mut sums = arguments.sum.then(new_sums).transpose()?;
        let stream = device.stream()?;

        let mut args = QuantizeArgs::new(x.tensor()?, quantized.tensor_mut()?);
        args.to.rule = arguments.rule.map(ScaleRule::from);
        args.to.eps = self.eps;
        args.to.power_of_two_scales = arguments.ue8m0;
        args.to.min_scale = arguments.min_scale;
        args.to.clamp = clamp.as_ref().map(DeviceTensor::tensor).transpose()?;
        args.to.row_sums = sums.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
        args.row_counts = row_counts.as_ref().map(DeviceTensor::tensor).transpose()?;
        if let Some(scale) = &input_scale {
            args.input_scale = Some(TensorScaleRef::new(scale.tensor()?, ScaleDirection::Decode));
        }
        args.launch(device, &stream)?;

        let codes = quantized.codes.download("q", &stream)?.with_shape(&codes_shape);
        let mut outputs = vec![codes];
        if let Some(sums) = sums {
            outputs.push(sums.download("sum", &stream)?.with_shape(&scales_shape));
        }
        if spec.format() == Format::Nvfp4 {
            outputs.push(Output::scalar("global_scale", quantized.read_global_scale(&stream)?));
        }
        let (dtype, bytes) = (spec.scales_dtype(), quantized.read_scales(&stream)?);
        outputs.push(Output { name: "scale", dtype, shape: scales_shape, bytes });
        Ok(outputs)
    }
}

/// Reads `row_counts`, which has either one axis or the batch axes of `x`.
fn read_row_counts(
    input: &Input,
    x_shape: &[usize],
    [entries, rows, _]: [usize; 3],
) -> Result<Option<Vec<i32>>> {
    let Some(counts) = input.tensor("row_counts") else { return Ok(None) };
    let (batch_axes, one_axis) = (&x_shape[..x_shape.len().saturating_sub(2)], &[entries]);
    let counts: Vec<i32> =
        counts.values(Dtype::I32, if counts.shape.len() > 1 { batch_axes } else { one_axis })?;
    if let Some(count) = counts.iter().find(|&&count| count < 0 || count as usize > rows) {
        bail!("`row_counts` holds {count}, but a count lies between 0 and the {rows} rows");
    }
    Ok(Some(counts))
}
