//! `warpweld run all-reduce`.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Pod;
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{
    Algorithm, Bootstrap, Buffer, Device, Element, EncodeScale, Group, QuantizedMut, Stream,
    ViewMut, bf16, f16,
};

use crate::commands::quantize::quantized;
use crate::devices::options::DeviceOptions;
use crate::devices::ranks::{Parts, Ranks};
use crate::devices::route::Route;
use crate::files::quantized::{FormatName, LayoutName, Part, QuantizedSpec};
use crate::files::say;
use crate::files::{Files, Paths, Tensor, pass_over};

const DEFAULT_EPS: f32 = 1e-6;
/// Operands of related operations, which this one lacks.
const UNSUPPORTED: &[&str] =
    &["reduce_op", "clamp", "row_counts", "input_scale", "zero_point", "smooth_scale"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    route: Route,
    /// Added to the mean square. Defaults to the input's `eps`, or else 1e-6.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
    /// Writes `q` and `scale` in place of `y`.
    #[arg(long, value_enum, default_value_t = Quant::None)]
    quant: Quant,
    /// The order of the scales of `fp8-group` and `nvfp4`.
    #[arg(long, value_enum, default_value_t = LayoutName::Linear)]
    layout: LayoutName,
    /// Writes `y` beside `q`.
    #[arg(long)]
    keep_plain: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Quant {
    None,
    /// FP8 E4M3, scaled by the input's `multiplier`.
    Fp8,
    /// FP8 E4M3, with a scale for each token.
    Fp8Token,
    /// FP8 E4M3, with a scale for each 128 elements.
    Fp8Group,
    /// FP4, with a scale for each 16 elements, beside the input's `global_scale`.
    Nvfp4,
}

impl Quant {
    fn format(self) -> Option<FormatName> {
        match self {
            Self::None => None,
            Self::Fp8 => Some(FormatName::Fp8),
            Self::Fp8Token => Some(FormatName::Fp8Token),
            Self::Fp8Group => Some(FormatName::Fp8Group),
            Self::Nvfp4 => Some(FormatName::Nvfp4),
        }
    }
}

pub fn run(choice: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    match files.input.required("x")?.working_type() {
        Dtype::BF16 => Job::<bf16>::read(&files, arguments)?.run(choice),
        Dtype::F16 => Job::<f16>::read(&files, arguments)?.run(choice),
        Dtype::F32 => Job::<f32>::read(&files, arguments)?.run(choice),
        other => bail!("`x` has type {other}, but BF16, F16 or F32 is needed"),
    }
}

struct Job<'a, T> {
    arguments: &'a Arguments,
    files: &'a Files,
    x: Tensor<'a>,
    /// The bytes of `x` as `T`.
    addends: Cow<'a, [u8]>,
    /// One rank's tokens and their length.
    shape: [usize; 2],
    gamma: Option<Vec<T>>,
    beta: Option<Vec<T>>,
    residual: Option<Vec<T>>,
    eps: f32,
    /// How one rank's `y` is quantized, and its `q` and `scale`.
    quantized: Option<(QuantizedSpec, [Part; 2])>,
    /// Of static FP8, or NVFP4's global scale.
    multiplier: f32,
}

impl<'a, T: Element> Job<'a, T> {
    fn read(files: &'a Files, arguments: &'a Arguments) -> Result<Self> {
        let (input, x) = (&files.input, files.input.required("x")?);
        let (ranks, rows, hidden) = match x.shape {
            &[ranks, ref rows @ .., hidden] if !rows.is_empty() => (ranks, rows, hidden),
            _ => bail!("`x` has shape {:?}, but [ranks, tokens, hidden] is needed", x.shape),
        };
        let (tokens, dtype) =
            (rows.iter().copied().fold(1, usize::saturating_mul), x.working_type());
        ensure!(ranks > 0, "`x` has shape {:?}, which leaves no rank", x.shape);
        ensure!(
            hidden > 0 || tokens == 0 || arguments.quant != Quant::Fp8Token,
            "`x` has shape {:?}, and an empty row has no scale",
            x.shape
        );
        let [gamma, beta] = ["gamma", "beta"]
            .map(|name| input.tensor(name).map(|it| it.values(dtype, &[hidden])).transpose());
        let (gamma, beta) = (gamma?, beta?);
        ensure!(gamma.is_some() || beta.is_none(), "`beta` is the norm's, so it needs `gamma`");
        let residual = input.tensor("residual").map(|residual| match residual.shape {
            [_, _] => residual.values(dtype, &[tokens, hidden]),
            _ => residual.values(dtype, &x.shape[1..]),
        });
        let eps = match arguments.eps {
            None if gamma.is_some() => input.number("eps")?,
            Some(_) if gamma.is_none() => {
                pass_over("`--eps`, because without `gamma` there is no norm");
                None
            }
            given => given,
        };
        let multiplier = match arguments.quant {
            Quant::Fp8 => input.required_scale("multiplier").context("`--quant fp8`")?,
            Quant::Nvfp4 => input.scale("global_scale")?.unwrap_or(1.0),
            _ => 1.0,
        };
        input.refuse_unread(UNSUPPORTED)?;
        let layout = arguments.layout;
        ensure!(
            layout == LayoutName::Linear
                || matches!(arguments.quant, Quant::Fp8Group | Quant::Nvfp4),
            "`--layout` is for `--quant fp8-group` and `--quant nvfp4`"
        );
        let quantized = arguments.quant.format().map(|format| {
            let stored = QuantizedSpec { format, layout, shape: vec![tokens, hidden] };
            let parts = [stored.codes()?, stored.scales()?];
            anyhow::Ok((stored, parts))
        });
        Ok(Self {
            arguments,
            files,
            x,
            addends: x.bytes_as(dtype)?,
            shape: [tokens, hidden],
            gamma,
            beta,
            residual: residual.transpose()?,
            eps: eps.unwrap_or(DEFAULT_EPS),
            quantized: quantized.transpose()?,
            multiplier,
        })
    }

    fn run(&self, choice: &DeviceOptions) -> Result<()> {
        let (ranks, count) = (Ranks::detect()?, self.x.shape[0]);
        let devices = self.arguments.route.devices(choice)?;
        let hosts = if ranks.launched().is_some() { "MPI processes" } else { "threads" };
        let gathered = ranks.run(&devices, count, |device, bootstrap| {
            if bootstrap.rank() == 0 {
                say(format!("{count} ranks as {hosts} on {}", devices.describe(device)))?;
            }
            self.run_rank(device, bootstrap)
        })?;
        gathered.map_or(Ok(()), |parts| self.write(&parts))
    }

    fn keeps_plain(&self) -> bool {
        self.arguments.quant == Quant::None || self.arguments.keep_plain
    }

    /// Gives `y`, `residual_out`, `q` and `scale`. Those that were not asked for are empty.
    fn run_rank(&self, device: &Device, bootstrap: &dyn Bootstrap) -> Result<Parts> {
        let (shape @ [_, hidden], route) = (self.shape, &self.arguments.route);
        let slice = self.addends.len() / bootstrap.size();
        let x: Vec<T> =
            bytemuck::pod_collect_to_vec(&self.addends[bootstrap.rank() * slice..][..slice]);
        let zeros_if = |wanted: bool| vec![T::zero(); if wanted { x.len() } else { 0 }];
        let upload =
            |values: &Option<Vec<T>>| values.as_ref().map(|v| device.upload(v)).transpose();
        let (gamma, beta) = (upload(&self.gamma)?, upload(&self.beta)?);
        let mut residual =
            device.upload(&self.residual.clone().unwrap_or(zeros_if(gamma.is_some())))?;
        let [q_bytes, scale_bytes] = self.quantized.as_ref().map_or([0; 2], |(_, parts)| {
            parts
                .each_ref()
                .map(|(dtype, shape)| dtype.bitsize() / 8 * shape.iter().product::<usize>())
        });
        let (scales, multiplier) =
            (device.zeros::<u8>(scale_bytes)?, device.upload(&[EncodeScale(self.multiplier)])?);
        let stream = device.stream()?;
        let mut group = Group::new(device, bootstrap, &route.options::<T>(shape))?;
        let mut y = route.operand(
            (device, &mut group, bootstrap),
            &stream,
            &zeros_if(self.keeps_plain()),
        )?;
        let q = route.operand((device, &mut group, bootstrap), &stream, &vec![0u8; q_bytes])?;
        let x = route.operand((device, &mut group, bootstrap), &stream, &x)?;
        // No rank may still be allocating when another's kernel waits for it.
        bootstrap.all_gather(&[0]).map_err(|error| anyhow!(error))?;

        let (mut whole, mut sharded) = (None, None);
        if self.residual.is_some() && route.algorithm() == Algorithm::TwoShot {
            sharded = Some(group.shard_residual(residual.view_mut(shape)?));
        } else if gamma.is_some() || self.residual.is_some() {
            whole = Some(residual.view_mut(shape)?);
        }
        let mut call = group.all_reduce(x.view(shape)?).algorithm(route.algorithm());
        call = match (whole, &mut sharded) {
            (Some(whole), _) if self.residual.is_some() => call.add_residual(whole),
            (Some(whole), _) => call.residual_out(whole),
            (_, Some(sharded)) => call.add_sharded_residual(sharded),
            _ => call,
        };
        if let Some(gamma) = &gamma {
            call = call.rms_norm(gamma.view([hidden])?, self.eps);
        }
        if let Some(beta) = &beta {
            call = call.beta(beta.view([hidden])?);
        }
        if self.keeps_plain() {
            call = call.output(y.view_mut(shape)?);
        }
        if let Some((stored, _)) = &self.quantized {
            let given = multiplier.view([1])?;
            // SAFETY: the buffers were made for these parts, and reading them waits for the work.
            let to = unsafe { quantized!(QuantizedMut, ViewMut, stored, shape, q, scales, given) };
            call = call.quantize(if stored.format == FormatName::Nvfp4 {
                to.global_scale(given)
            } else {
                to
            });
        }
        call.launch(&stream)?;
        sharded.map(|sharded| group.gather_residual(sharded).launch(&stream)).transpose()?;
        group.synchronize(&stream)?;
        let scales = match self.arguments.quant {
            Quant::Fp8 => (1.0 / self.multiplier).to_le_bytes().into(),
            _ => scales.read(&stream)?,
        };
        Ok(vec![bytes(&y, &stream)?, bytes(&residual, &stream)?, q.read(&stream)?, scales])
    }

    /// Stacks the ranks' parts. With `q`, it is a file that `run dequantize` reads.
    fn write(&self, ranks: &[Parts]) -> Result<()> {
        let wide = (self.x.working_type(), self.x.shape.to_vec());
        let has_residual = self.gamma.is_some() || self.residual.is_some();
        let mut outputs = [
            ("y", self.keeps_plain().then(|| wide.clone())),
            ("residual_out", has_residual.then_some(wide)),
            ("q", None),
            ("scale", None),
        ];
        let mut metadata = HashMap::new();
        if let Some((own, [_, (dtype, flat)])) = &self.quantized {
            // Other layouts pad each rank's tokens as one matrix.
            let is_linear = own.layout == LayoutName::Linear;
            let rest = if is_linear { &self.x.shape[1..] } else { &self.shape };
            let stored = QuantizedSpec { shape: [&[ranks.len()], rest].concat(), ..*own };
            outputs[2].1 = Some(stored.codes()?);
            outputs[3].1 = Some(if is_linear && !stored.is_static() {
                stored.scales()?
            } else {
                (*dtype, vec![ranks.len(), flat[0]])
            });
            metadata = stored.metadata();
        }
        metadata.insert("operation".into(), "all-reduce".into());
        let stacked = [0, 1, 2, 3]
            .map(|index| ranks.iter().map(|parts| &parts[index][..]).collect::<Vec<_>>().concat());
        let mut tensors = Vec::new();
        for ((name, part), bytes) in outputs.iter().zip(&stacked) {
            tensors.extend(part.iter().map(|(dtype, shape)| Tensor {
                name,
                dtype: *dtype,
                shape,
                bytes,
            }));
        }
        let bytes = &self.multiplier.to_le_bytes();
        if self.arguments.quant == Quant::Nvfp4 {
            tensors.push(Tensor { name: "global_scale", dtype: Dtype::F32, shape: &[1], bytes });
        }
        self.files.write(&tensors, metadata)
    }
}

fn bytes<T: Pod>(buffer: &Buffer<T>, stream: &Stream) -> Result<Vec<u8>> {
    Ok(bytemuck::cast_slice(&buffer.read(stream)?).to_vec())
}
