//! The quantizer that ends an operation on one device, from flags and an input file's entries to the
//! arguments of a call and the tensors of the output file.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::untyped::QuantizedTensorMut;
use warpweld::{DType, Device, Format, ScaleRule, Stream};

use super::quantized::QuantizedBuffers;
use super::tensor::DeviceTensor;
use crate::files::quantized::{FormatName, LayoutName, QuantizedSpec, Scope};
use crate::files::{Input, Output, Value, pass_over};

/// The flags of every subcommand that has a quantizer, apart from its format.
#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
#[group(skip)]
pub struct QuantizerFlags {
    /// The order in which block scales are stored. The default is `linear`.
    #[arg(long, value_enum)]
    layout: Option<LayoutName>,
    /// Pads each row of a block format with zeros, to a multiple of this many elements.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pad_to: Option<u32>,
    /// What each of NVFP4's global scales serves. The default is `tensor`, unless the input has its own.
    #[arg(long, value_enum, value_name = "SCOPE")]
    global_scale: Option<Scope>,
    /// How an MX format rounds its scales. The default is `up`.
    #[arg(long, value_enum)]
    rule: Option<RuleName>,
    /// Keeps per-token FP8 scales from going below 1/229376.
    #[arg(long)]
    min_scale: bool,
    /// Rounds the scales of FP8 groups or blocks up to powers of two.
    #[arg(long)]
    ue8m0: bool,
    /// Also writes each row's sum, for a per-token format.
    #[arg(long)]
    sum: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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

impl QuantizerFlags {
    /// The quantizer of an operation that may have none, as in [`Quantizer::read`]. Without a format, every
    /// flag is refused.
    pub fn read(
        &self,
        input: &Input,
        format: Option<FormatName>,
        shape: &[usize],
    ) -> Result<Option<Quantizer>> {
        ensure!(format.is_some() || *self == Self::default(), "a quantizer's flags need `--quant`");
        format.map(|format| Quantizer::read(input, self, format, shape)).transpose()
    }

    /// Describes the quantized tensor, and refuses flags that do not fit the format or the layout.
    fn spec(&self, format: FormatName, shape: &[usize]) -> Result<QuantizedSpec> {
        let mut spec = QuantizedSpec::new(format, self.layout.unwrap_or(LayoutName::Linear), shape);
        let (format, [.., columns]) = (spec.format(), spec.batched()?);
        ensure!(
            self.ue8m0 || !(format.is_grouped() && spec.scales_dtype() == DType::E8m0),
            "this layout holds scales as bytes, so it needs `--ue8m0`"
        );
        ensure!(format.is_grouped() || !self.ue8m0, "`--ue8m0` is for fp8-group and fp8-block");
        ensure!(
            format.is_per_token() || !(self.sum || self.min_scale),
            "`--sum` and `--min-scale` are for the per-token formats"
        );
        if self.min_scale && format == Format::Int8PerToken {
            pass_over("`--min-scale`, which bounds only FP8 scales");
        }
        ensure!(
            format == Format::Nvfp4 || self.global_scale.is_none(),
            "`--global-scale` is for nvfp4"
        );
        spec.scope = self.global_scale.unwrap_or(Scope::Tensor);
        if let Some(multiple) = self.pad_to.map(|multiple| multiple as usize) {
            let padded = columns.div_ceil(multiple).saturating_mul(multiple);
            spec.pad(padded).context("`--pad-to`")?;
        }
        Ok(spec)
    }
}

/// The quantizer that a file and the flags ask for, with its operands on the host.
pub struct Quantizer {
    flags: QuantizerFlags,
    spec: QuantizedSpec,
    /// The encode scale of a static format, or NVFP4's global scales.
    multipliers: Option<Vec<f32>>,
    clamp: Option<[f32; 2]>,
    /// The least amax that the scale of an FP8 group or block is made from.
    pub eps: Option<f32>,
}

/// A quantizer's operands and results on a device.
pub struct QuantizerBuffers<'a> {
    quantizer: &'a Quantizer,
    quantized: QuantizedBuffers,
    clamp: Option<DeviceTensor>,
    sums: Option<DeviceTensor>,
}

impl Quantizer {
    /// Reads the quantizer of values that have `shape` in a file. It reads only the operands that the
    /// format uses, so that any other is refused or listed.
    pub fn read(
        input: &Input,
        flags: &QuantizerFlags,
        format: FormatName,
        shape: &[usize],
    ) -> Result<Self> {
        let mut spec = flags.spec(format, shape)?;
        let (format, flagged_scales) = (spec.format(), spec.global_scales_len());
        let multipliers = match format {
            Format::Nvfp4 => spec.read_global_scales(input)?,
            _ if format.is_static() => {
                Some(vec![input.required_scale("multiplier").context("a static format")?])
            }
            _ => None,
        };
        ensure!(
            flags.global_scale.is_none() || spec.global_scales_len() == flagged_scales,
            "`--global-scale` asks for {flagged_scales} scales, but `global_scale` has {}; to compute \
             them, give `--ignore global_scale`",
            spec.global_scales_len()
        );
        if let Some([_, width]) = format.block() {
            for name in ["block_size", "group_size"] {
                let is_width = |value: &Value| {
                    (value.items(Value::count)?.last() == Some(&width)).then_some(())
                };
                input.parameter(name, &format!("{width}, which this format has"), is_width)?;
            }
        }
        let clamp = if format.is_per_token() { input.bounds("clamp")? } else { None };
        let eps = if format.is_grouped() { input.number("group_eps")? } else { None };
        Ok(Self { flags: *flags, spec, multipliers, clamp, eps })
    }

    /// Whether it computes one global scale of NVFP4 for several rows, which takes a pass of its own.
    pub fn measures_input(&self) -> bool {
        self.format() == Format::Nvfp4
            && self.multipliers.is_none()
            && self.spec.scope != Scope::Row
    }

    /// The names that would change the quantizer's result. A subcommand refuses them if they stay unread.
    pub fn unsupported(&self) -> Vec<&'static str> {
        let (flags, format) = (&self.flags, self.format());
        let flagged = [
            ("rule", format.is_mx() && flags.rule.is_none()),
            ("ue8m0", format.is_grouped() && !flags.ue8m0),
            ("min_scale", format.is_per_token() && !flags.min_scale),
            ("padded_columns", format.block().is_some() && flags.pad_to.is_none()),
        ];
        let unflagged = flagged.into_iter().filter_map(|(name, applies)| applies.then_some(name));
        unflagged.chain(["clamp", "zero_point", "smooth_scale"]).collect()
    }

    pub fn format(&self) -> Format {
        self.spec.format()
    }

    /// The shape that the values must have in the call: their entries, rows and columns.
    pub fn shape(&self) -> Result<[usize; 3]> {
        self.spec.batched()
    }

    /// The metadata with which `run dequantize` can read the outputs.
    pub fn metadata(&self) -> HashMap<String, String> {
        self.spec.metadata()
    }

    pub fn upload(&self, device: &Device) -> Result<QuantizerBuffers<'_>> {
        let (shape @ [entries, rows, _], multipliers) =
            (self.shape()?, self.multipliers.as_deref());
        let sums = || DeviceTensor::zeros(device, DType::F32, &[entries.saturating_mul(rows)]);
        Ok(QuantizerBuffers {
            quantizer: self,
            quantized: QuantizedBuffers::new(device, &self.spec, &shape, multipliers)?,
            clamp: self
                .clamp
                .map(|bounds| DeviceTensor::from_slice(device, &bounds))
                .transpose()?,
            sums: self.flags.sum.then(sums).transpose()?,
        })
    }
}

impl QuantizerBuffers<'_> {
    /// Lends the buffers to the call that writes them.
    pub fn tensor_mut(&mut self) -> Result<QuantizedTensorMut<'_>> {
        let (Quantizer { flags, eps, .. }, mut to) = (self.quantizer, self.quantized.tensor_mut()?);
        (to.rule, to.eps) = (flags.rule.map(ScaleRule::from), *eps);
        (to.power_of_two_scales, to.min_scale) = (flags.ue8m0, flags.min_scale);
        to.clamp = self.clamp.as_ref().map(DeviceTensor::tensor).transpose()?;
        to.row_sums = self.sums.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
        Ok(to)
    }

    /// Waits for the stream, and returns `q` and `scale`, with any `sum` and `global_scale`.
    pub fn download(&self, stream: &Stream) -> Result<Vec<Output>> {
        let (spec, quantized) = (&self.quantizer.spec, &self.quantized);
        let (codes_shape, shape) = (spec.codes_shape()?, spec.scales_shape()?);
        let mut outputs = vec![quantized.codes.download("q", stream)?.with_shape(&codes_shape)];
        if let Some(sums) = &self.sums {
            outputs.push(sums.download("sum", stream)?.with_shape(&shape));
        }
        if spec.format() == Format::Nvfp4 {
            let scales = quantized.multipliers.download("global_scale", stream)?;
            outputs.push(scales.with_shape(&spec.global_scales_shape(spec.scope)));
        }
        let (dtype, bytes) = (spec.scales_dtype(), quantized.read_scales(stream)?);
        outputs.push(Output { name: "scale", dtype, shape, bytes });
        Ok(outputs)
    }
}

/// Reads `row_counts`, which has either one axis or the batch axes of `x`.
pub fn read_row_counts(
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
