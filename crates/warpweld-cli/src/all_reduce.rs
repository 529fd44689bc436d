//! `warpweld run all-reduce`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Pod;
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{
    Algorithm, Bootstrap, Buffer, Device, Element, EncodeScale, Group, QuantizedMut, Stream,
    ViewMut, bf16, f16,
};

use crate::devices::Choice;
use crate::quantize::quantized;
use crate::quantize::stored::{FormatName, LayoutName, Part, Stored};
use crate::ranks::{Parts, Ranks};
use crate::route::Route;
use crate::say;
use crate::tensors::{self, Input, Tensor};

const DEFAULT_EPS: f32 = 1e-6;

#[derive(clap::Args)]
pub struct Arguments {
    /// Holds `x`, and perhaps `gamma`, `beta`, `residual`, `multiplier` and `global_scale`.
    input: PathBuf,
    /// Receives what each rank ends up with, stacked.
    #[arg(short, long)]
    output: PathBuf,
    #[command(flatten)]
    route: Route,
    /// Added to the mean square. Defaults to `eps` in the metadata's `params`, or else 1e-6.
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

pub fn run(choice: &Choice, arguments: &Arguments) -> Result<()> {
    let input = Input::read(&arguments.input)?;
    match input.required("x")?.dtype {
        Dtype::BF16 => Job::<bf16>::read(&input, arguments)?.run(choice),
        Dtype::F16 => Job::<f16>::read(&input, arguments)?.run(choice),
        Dtype::F32 => Job::<f32>::read(&input, arguments)?.run(choice),
        other => bail!("`x` has type {other}, but BF16, F16 or F32 is needed"),
    }
}

struct Job<'a, T> {
    arguments: &'a Arguments,
    x: Tensor<'a>,
    shape: [usize; 2],
    gamma: Option<Vec<T>>,
    beta: Option<Vec<T>>,
    residual: Option<Vec<T>>,
    eps: f32,
    /// How one rank's `y` is quantized, and its `q` and `scale`.
    quantized: Option<(Stored, [Part; 2])>,
    /// Of static FP8, or NVFP4's global scale.
    multiplier: f32,
}

impl<'a, T: Element> Job<'a, T> {
    fn read(input: &'a Input, arguments: &'a Arguments) -> Result<Self> {
        let x = input.required("x")?;
        let &[ranks, tokens, hidden] = x.shape else {
            bail!("`x` has shape {:?}, but [ranks, tokens, hidden] is needed", x.shape);
        };
        ensure!(ranks > 0, "`x` has shape {:?}, which leaves no rank", x.shape);
        ensure!(
            hidden > 0 || tokens == 0 || arguments.quant != Quant::Fp8Token,
            "`x` has shape {:?}, and an empty row has no scale",
            x.shape
        );
        let normalises = input.tensor("gamma").is_some();
        let for_norm = |name, shape: &[usize]| {
            let tensor = input.tensor(name).filter(|_| normalises);
            tensor.map(|tensor| tensor.values(x.dtype, shape)).transpose()
        };
        let eps = match arguments.eps {
            None if normalises => input.parameter("eps")?.map(|eps| eps as f32),
            given => given,
        };
        let multiplier = match arguments.quant {
            Quant::Fp8 => input.required("multiplier").context("`--quant fp8`")?.positive()?,
            Quant::Nvfp4 => input.tensor("global_scale").map_or(Ok(1.0), Tensor::positive)?,
            _ => 1.0,
        };
        let layout = arguments.layout;
        ensure!(
            layout == LayoutName::Linear
                || matches!(arguments.quant, Quant::Fp8Group | Quant::Nvfp4),
            "`--layout` is for `--quant fp8-group` and `--quant nvfp4`"
        );
        let quantized = arguments.quant.format().map(|format| {
            let stored = Stored { format, layout, shape: vec![tokens, hidden] };
            let parts = [stored.codes()?, stored.scales()?];
            anyhow::Ok((stored, parts))
        });
        Ok(Self {
            arguments,
            x,
            shape: [tokens, hidden],
            gamma: for_norm("gamma", &[hidden])?,
            beta: for_norm("beta", &[hidden])?,
            residual: for_norm("residual", &[tokens, hidden])?,
            eps: eps.unwrap_or(DEFAULT_EPS),
            quantized: quantized.transpose()?,
            multiplier,
        })
    }

    fn run(&self, choice: &Choice) -> Result<()> {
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
        let slice = self.x.bytes.len() / bootstrap.size();
        let x: Vec<T> =
            bytemuck::pod_collect_to_vec(&self.x.bytes[bootstrap.rank() * slice..][..slice]);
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
        } else if gamma.is_some() {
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

    fn write(&self, ranks: &[Parts]) -> Result<()> {
        let wide = (self.x.dtype, self.shape.to_vec());
        let quantized = |index: usize| self.quantized.as_ref().map(|(_, parts)| &parts[index]);
        let outputs = [
            ("y", self.keeps_plain().then_some(&wide)),
            ("residual_out", self.gamma.is_some().then_some(&wide)),
            ("q", quantized(0)),
            ("scale", quantized(1)),
        ];
        let mut stacked = Vec::new();
        for (index, (name, part)) in outputs.into_iter().enumerate() {
            let bytes = ranks.iter().map(|parts| &parts[index][..]).collect::<Vec<_>>().concat();
            stacked.extend(part.map(|(dtype, shape)| {
                (name, *dtype, [&[ranks.len()], &shape[..]].concat(), bytes)
            }));
        }
        let tensors: Vec<_> = stacked
            .iter()
            .map(|(name, dtype, shape, bytes)| Tensor { name, dtype: *dtype, shape, bytes })
            .collect();
        let metadata = HashMap::from([("operation".into(), "all-reduce".into())]);
        tensors::write(&self.arguments.output, &tensors, metadata)
    }
}

fn bytes<T: Pod>(buffer: &Buffer<T>, stream: &Stream) -> Result<Vec<u8>> {
    Ok(bytemuck::cast_slice(&buffer.read(stream)?).to_vec())
}
