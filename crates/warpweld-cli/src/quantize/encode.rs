//! `warpweld run quantize`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{
    Buffer, DecodeScale, Device, E4m3, EncodeScale, Quantizable, Quantize, QuantizedMut, ScaleRule,
    View, ViewMut, bf16, f16,
};

use super::quantized;
use super::stored::{FormatName, LayoutName, Part, Stored};
use crate::devices::Choice;
use crate::tensors::{self, Input, Tensor};

#[derive(clap::Args)]
pub struct Arguments {
    /// Holds `x`, and perhaps `multiplier`, `global_scale`, `input_scale`, `clamp` and `row_counts`.
    input: PathBuf,
    /// Receives `q` and `scale`, and perhaps `global_scale` and `sum`.
    #[arg(short, long)]
    output: PathBuf,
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
    /// The least magnitude that such a scale is made from. The default is 1e-4.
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

pub fn run(choice: &Choice, arguments: &Arguments) -> Result<()> {
    let input = Input::read(&arguments.input)?;
    let x = input.required("x")?;
    let stored =
        Stored { format: arguments.format, layout: arguments.layout, shape: x.shape.into() };
    ensure!(
        arguments.ue8m0 || !stored.has_ue8m0_groups(),
        "this layout holds scales as bytes, so it needs `--ue8m0`"
    );
    let grouped = matches!(stored.format, FormatName::Fp8Group | FormatName::Fp8Block);
    ensure!(grouped || !arguments.ue8m0, "`--ue8m0` is for fp8-group and fp8-block");
    ensure!(
        stored.is_per_token() || !(arguments.sum || arguments.min_scale),
        "`--sum` and `--min-scale` are for the per-token formats"
    );
    let job = Job { arguments, input: &input, stored, device: choice.open_one()? };
    match x.dtype {
        Dtype::BF16 => job.run::<bf16>(x, |call, _| call),
        Dtype::F16 => job.run::<f16>(x, |call, _| call),
        Dtype::F32 => job.run::<f32>(x, |call, _| call),
        Dtype::F8_E4M3 => job.run::<E4m3>(x, |call, scale| call.input_scale(scale)),
        other => bail!("`x` has type {other}, but BF16, F16, F32 or F8_E4M3 is needed"),
    }
}

struct Job<'a> {
    arguments: &'a Arguments,
    input: &'a Input,
    stored: Stored,
    device: Device,
}

impl Job<'_> {
    fn run<T: Quantizable>(
        &self,
        x: Tensor<'_>,
        scale_input: for<'q> fn(Quantize<'q, T, 3>, View<'q, DecodeScale, 1>) -> Quantize<'q, T, 3>,
    ) -> Result<()> {
        let Self { arguments, input, stored, device } = self;
        let (shape @ [entries, ..], nvfp4) =
            (stored.batched()?, stored.format == FormatName::Nvfp4);
        let given = match input.tensor("global_scale").filter(|_| nvfp4) {
            _ if stored.is_static() => {
                Some(input.required("multiplier").context("a static format")?)
            }
            global_scale => global_scale,
        };
        let given = given.map(Tensor::positive).transpose()?;
        let counts = input.tensor("row_counts").map(|counts| counts.values(Dtype::I32, &[entries]));
        let counts = counts.transpose()?.map(|counts| device.upload::<i32>(&counts)).transpose()?;
        let input_scale = input.tensor("input_scale").filter(|_| x.dtype == Dtype::F8_E4M3);
        let upload =
            |scale: Tensor<'_>| anyhow::Ok(device.upload(&[DecodeScale(scale.positive()?)])?);
        let (input_scale, clamp) = (input_scale.map(upload).transpose()?, self.clamp()?);
        let (codes_part, scales_part) = (stored.codes()?, stored.scales()?);
        let (codes, scales) = (self.allocate(&codes_part)?, self.allocate(&scales_part)?);
        let mut scale = device.upload(&[EncodeScale(given.unwrap_or(1.0))])?;
        let mut sums =
            device.zeros::<f32>(if arguments.sum { scales.len() / size_of::<f32>() } else { 0 })?;
        let (x, stream) =
            (device.upload::<T>(&bytemuck::pod_collect_to_vec(x.bytes))?, device.stream()?);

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
        tensors::write(&arguments.output, &tensors, stored.metadata())
    }

    fn clamp(&self) -> Result<Option<Buffer<f32>>> {
        let Some(clamp) = self.input.tensor("clamp").filter(|_| self.stored.is_per_token()) else {
            return Ok(None);
        };
        let bounds: Vec<f32> = clamp.values(Dtype::F32, &[2])?;
        ensure!(bounds[0] <= bounds[1], "`clamp` is {bounds:?}, but must be [low, high]");
        Ok(Some(self.device.upload(&bounds)?))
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
        if let Some(eps) = self.eps {
            to = to.eps(eps);
        }
        to.power_of_two_scales(self.ue8m0).min_scale(self.min_scale)
    }
}
