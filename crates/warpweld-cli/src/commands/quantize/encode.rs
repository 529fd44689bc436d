//! `warpweld run quantize`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{
    Buffer, DecodeScale, Device, E4m3, EncodeScale, Quantizable, Quantize, QuantizedMut, ScaleRule,
    View, ViewMut, bf16, f16,
};

use super::quantized;
use crate::devices::options::DeviceOptions;
use crate::files::quantized::{FormatName, LayoutName, Part, QuantizedSpec};
use crate::files::{Files, Paths, Tensor, Value};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// The tensor to quantize, such as a weight of a checkpoint. The default is `x`.
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// `int8` and `fp8` are scaled by the input's `multiplier`.
    #[arg(long, value_enum)]
    format: FormatName,
    /// The order of block scales.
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
    /// The least magnitude that such a scale is made from. Defaults to the input's `eps`, or else 1e-4.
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

pub fn run(choice: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let x = files.input.required(arguments.tensor.as_deref().unwrap_or("x"));
    let x = x.map_err(|absent| anyhow!("{absent}; choose one with `--tensor NAME`"))?;
    let stored =
        QuantizedSpec { format: arguments.format, layout: arguments.layout, shape: x.shape.into() };
    ensure!(
        arguments.ue8m0 || !stored.has_ue8m0_groups(),
        "this layout holds scales as bytes, so it needs `--ue8m0`"
    );
    ensure!(stored.is_grouped() || !arguments.ue8m0, "`--ue8m0` is for fp8-group and fp8-block");
    ensure!(
        stored.is_per_token() || !(arguments.sum || arguments.min_scale),
        "`--sum` and `--min-scale` are for the per-token formats"
    );
    let job = Job { arguments, files: &files, stored, device: choice.open_one()? };
    match x.working_type() {
        Dtype::BF16 => job.run::<bf16>(x, |call, _| call),
        Dtype::F16 => job.run::<f16>(x, |call, _| call),
        Dtype::F32 => job.run::<f32>(x, |call, _| call),
        Dtype::F8_E4M3 => job.run::<E4m3>(x, |call, scale| call.input_scale(scale)),
        other => bail!("`{}` has type {other}, but BF16, F16, F32 or F8_E4M3 is needed", x.name),
    }
}

struct Job<'a> {
    arguments: &'a Arguments,
    files: &'a Files,
    stored: QuantizedSpec,
    device: Device,
}

impl Job<'_> {
    fn run<T: Quantizable>(
        &self,
        x: Tensor<'_>,
        scale_input: for<'q> fn(Quantize<'q, T, 3>, View<'q, DecodeScale, 1>) -> Quantize<'q, T, 3>,
    ) -> Result<()> {
        let Self { arguments, files: files @ Files { input, .. }, stored, device } = self;
        let (shape @ [entries, ..], nvfp4) =
            (stored.batched()?, stored.format == FormatName::Nvfp4);
        let given = match stored.format {
            _ if stored.is_static() => {
                Some(input.required_scale("multiplier").context("a static format")?)
            }
            FormatName::Nvfp4 => input.scale("global_scale")?,
            _ => None,
        };
        let input_scale =
            if x.dtype == Dtype::F8_E4M3 { input.scale("input_scale")? } else { None };
        let input_scale = input_scale.map(|it| device.upload(&[DecodeScale(it)])).transpose()?;
        let clamp = if stored.is_per_token() { input.bounds("clamp")? } else { None };
        let clamp = clamp.map(|bounds| device.upload(&bounds)).transpose()?;
        let eps = match arguments.eps {
            None if stored.is_grouped() => input.number("eps")?,
            given => given,
        };
        let counts = self.row_counts()?;
        self.refuse_unread(x, input_scale.is_some())?;
        let (codes_part, scales_part) = (stored.codes()?, stored.scales()?);
        let (codes, scales) = (self.allocate(&codes_part)?, self.allocate(&scales_part)?);
        let mut scale = device.upload(&[EncodeScale(given.unwrap_or(1.0))])?;
        let mut sums =
            device.zeros::<f32>(if arguments.sum { scales.len() / size_of::<f32>() } else { 0 })?;
        let (x, stream) = (
            device.upload::<T>(&bytemuck::pod_collect_to_vec(&x.bytes_as(x.working_type())?))?,
            device.stream()?,
        );

        let multiplier = device.upload(&[EncodeScale(given.unwrap_or(1.0))])?;
        // SAFETY: the buffers were made for these parts, and reading them waits for the work.
        let mut to = unsafe {
            quantized!(QuantizedMut, ViewMut, stored, shape, codes, scales, multiplier.view([1])?)
        };
        if nvfp4 && given.is_some() {
            to = to.global_scale(multiplier.view([1])?);
        } else if nvfp4 {
            to = to.compute_global_scale(scale.view_mut([1])?);
        }
        if let Some(clamp) = &clamp {
            to = to.clamp(clamp.view([2])?);
        }
        if arguments.sum {
            let rows = sums.len();
            to = to.row_sums(sums.view_mut([rows])?);
        }
        if let Some(eps) = eps {
            to = to.eps(eps);
        }
        let mut call = device.quantize(x.view(shape)?, arguments.apply(to));
        if let Some(scale) = &input_scale {
            call = scale_input(call, scale.view([1])?);
        }
        if let Some(counts) = &counts {
            call = call.row_counts(counts.view([entries])?);
        }
        call.launch(&stream)?;

        let (codes, sums, scale) =
            (codes.read(&stream)?, sums.read(&stream)?, scale.read(&stream)?[0].0);
        let scales = if stored.is_static() {
            (1.0 / scale).to_le_bytes().into()
        } else {
            scales.read(&stream)?
        };
        let (global_part, global) = ((Dtype::F32, vec![1]), scale.to_le_bytes());
        let outputs = [
            ("q", &codes_part, &codes[..], true),
            ("scale", &scales_part, &scales, true),
            ("global_scale", &global_part, &global, nvfp4),
            ("sum", &scales_part, bytemuck::cast_slice(&sums), arguments.sum),
        ];
        let mut tensors = Vec::new();
        for (name, (dtype, shape), bytes, wanted) in outputs {
            tensors.extend(wanted.then_some(Tensor { name, dtype: *dtype, shape, bytes }));
        }
        files.write(&tensors, stored.metadata())
    }

    fn row_counts(&self) -> Result<Option<Buffer<i32>>> {
        let Some(counts) = self.files.input.tensor("row_counts") else { return Ok(None) };
        let ([entries, rows, _], shape) = (self.stored.batched()?, &self.stored.shape);
        let batch = &shape[..shape.len().saturating_sub(2)];
        let flat = &[entries];
        let counts: Vec<i32> =
            counts.values(Dtype::I32, if counts.shape.len() > 1 { batch } else { flat })?;
        if let Some(count) = counts.iter().find(|&&count| count < 0 || count as usize > rows) {
            bail!("`row_counts` holds {count}, but a count lies between 0 and the {rows} rows");
        }
        Ok(Some(self.device.upload(&counts)?))
    }

    fn refuse_unread(&self, x: Tensor<'_>, has_input_scale: bool) -> Result<()> {
        let (Self { arguments, stored, .. }, input) = (self, &self.files.input);
        if let Some([_, width]) = stored.format().block() {
            for name in ["block_size", "group_size"] {
                let is_width = |value: &Value| {
                    (value.items(Value::count)?.last() == Some(&width)).then_some(())
                };
                input.parameter(name, &format!("{width}, which this format has"), is_width)?;
            }
        }
        let is_mx = matches!(stored.format, FormatName::Mxfp4 | FormatName::Mxfp8);
        // A tensor that was chosen by name has a checkpoint's other weights around it.
        let is_alone = arguments.tensor.is_none();
        let unsupported = [
            (&["clamp", "zero_point", "smooth_scale"][..], true),
            (&["gamma", "beta", "residual", "input_scale"], is_alone),
            (&["scale"], x.dtype == Dtype::F8_E4M3 && !has_input_scale),
            (&["rule"], is_mx && arguments.rule.is_none()),
            (&["ue8m0"], stored.is_grouped() && !arguments.ue8m0),
            (&["min_scale"], stored.is_per_token() && !arguments.min_scale),
        ];
        let names = unsupported.into_iter().filter(|(_, applies)| *applies);
        input.refuse_unread(&names.flat_map(|(names, _)| names).copied().collect::<Vec<_>>())
    }

    fn allocate(&self, (dtype, shape): &Part) -> Result<Buffer<u8>> {
        let bytes =
            shape.iter().fold(dtype.bitsize() / 8, |bytes, &axis| bytes.saturating_mul(axis));
        Ok(self.device.zeros(bytes)?)
    }
}

impl Arguments {
    fn apply<'a>(&self, mut to: QuantizedMut<'a, 3>) -> QuantizedMut<'a, 3> {
        if let Some(rule) = self.rule {
            to = to.rule(match rule {
                RuleName::Up => ScaleRule::Up,
                RuleName::Floor => ScaleRule::Floor,
                RuleName::Even => ScaleRule::Even,
                RuleName::Ceil => ScaleRule::Ceil,
            });
        }
        to.power_of_two_scales(self.ue8m0).min_scale(self.min_scale)
    }
}
