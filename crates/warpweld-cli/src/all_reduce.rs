//! `warpweld run all-reduce`.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use clap::ValueEnum;
use safetensors::Dtype;
use warpweld::{
    Algorithm, Bootstrap, Buffer, DecodeScale, Device, Element, EncodeScale, Group, GroupOptions,
    QuantizedMut, Stream, bf16, f16,
};

use crate::devices::Choice;
use crate::ranks::{Parts, Ranks};
use crate::say;
use crate::tensors::{self, Input, Tensor};

const DEFAULT_EPS: f32 = 1e-6;

#[derive(clap::Args)]
pub struct Arguments {
    /// Holds `x`, and perhaps `gamma`, `beta`, `residual` and `multiplier`.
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
    /// Writes `y` beside `q`.
    #[arg(long)]
    keep_plain: bool,
}

/// How ranks exchange their addends.
#[derive(clap::Args)]
pub struct Route {
    /// Every choice gives the same bits.
    #[arg(long, value_enum, default_value_t = AlgorithmName::Auto)]
    algorithm: AlgorithmName,
    /// Both choices mean peer-to-peer stores.
    #[arg(long, value_parser = ["auto", "p2p"], default_value = "auto")]
    transport: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum AlgorithmName {
    Auto,
    OneShot,
    LamportOneShot,
    TwoShot,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Quant {
    None,
    /// FP8 E4M3, scaled by the input's `multiplier`.
    Fp8,
    /// FP8 E4M3, with a scale for each token.
    Fp8Token,
}

impl Route {
    pub fn algorithm(&self) -> Algorithm {
        match self.algorithm {
            AlgorithmName::Auto => Algorithm::Auto,
            AlgorithmName::OneShot | AlgorithmName::LamportOneShot => Algorithm::LamportOneShot,
            AlgorithmName::TwoShot => Algorithm::TwoShot,
        }
    }

    /// A group that takes this route with messages of up to this shape.
    pub fn options<T: Element>(&self, [tokens, hidden]: [usize; 2]) -> GroupOptions {
        let options = GroupOptions::new::<T>(tokens, hidden);
        match self.algorithm() {
            Algorithm::LamportOneShot => options.one_shot_limit(usize::MAX),
            _ => options,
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
            _ => 1.0,
        };
        Ok(Self {
            arguments,
            x,
            shape: [tokens, hidden],
            gamma: for_norm("gamma", &[hidden])?,
            beta: for_norm("beta", &[hidden])?,
            residual: for_norm("residual", &[tokens, hidden])?,
            eps: eps.unwrap_or(DEFAULT_EPS),
            multiplier,
        })
    }

    fn run(&self, choice: &Choice) -> Result<()> {
        let (ranks, devices, count) = (Ranks::detect()?, choice.resolve()?, self.x.shape[0]);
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
        let (shape @ [tokens, hidden], quant) = (self.shape, self.arguments.quant);
        let slice = self.x.bytes.len() / bootstrap.size();
        let x: Vec<T> =
            bytemuck::pod_collect_to_vec(&self.x.bytes[bootstrap.rank() * slice..][..slice]);
        let len_if = |wanted: bool| if wanted { x.len() } else { 0 };
        let upload =
            |values: &Option<Vec<T>>| values.as_ref().map(|v| device.upload(v)).transpose();
        let (gamma, beta) = (upload(&self.gamma)?, upload(&self.beta)?);
        let residual = upload(&self.residual)?;
        let mut y = device.zeros::<T>(len_if(self.keeps_plain()))?;
        let mut residual_out = device.zeros::<T>(len_if(gamma.is_some()))?;
        let mut q = device.zeros(len_if(quant != Quant::None))?;
        let multiplier = device.upload(&[EncodeScale(self.multiplier)])?;
        let mut scales = match quant {
            Quant::Fp8Token => device.zeros(tokens)?,
            _ => device.upload(&[DecodeScale(1.0 / self.multiplier)])?,
        };
        let (x, stream) = (device.upload(&x)?, device.stream()?);

        let route = &self.arguments.route;
        let mut group = Group::new(device, bootstrap, &route.options::<T>(shape))?;
        let mut call = group.all_reduce(x.view(shape)?).algorithm(route.algorithm());
        if let Some(gamma) = &gamma {
            call = call.rms_norm(gamma.view([hidden])?, self.eps);
            call = call.residual_out(residual_out.view_mut(shape)?);
        }
        if let Some(beta) = &beta {
            call = call.beta(beta.view([hidden])?);
        }
        if let Some(residual) = &residual {
            call = call.add_residual_from(residual.view(shape)?);
        }
        if self.keeps_plain() {
            call = call.output(y.view_mut(shape)?);
        }
        call = match quant {
            Quant::None => call,
            Quant::Fp8 => {
                call.quantize(QuantizedMut::fp8(q.view_mut(shape)?, multiplier.view([1])?))
            }
            Quant::Fp8Token => call.quantize(QuantizedMut::fp8_per_token(
                q.view_mut(shape)?,
                scales.view_mut([tokens])?,
            )),
        };
        call.launch(&stream)?;
        group.synchronize(&stream)?;
        [
            bytes(&y, &stream),
            bytes(&residual_out, &stream),
            bytes(&q, &stream),
            bytes(&scales, &stream),
        ]
        .into_iter()
        .collect()
    }

    fn write(&self, ranks: &[Parts]) -> Result<()> {
        let (Tensor { dtype, shape, .. }, quant) = (self.x, self.arguments.quant);
        let scales = [ranks.len(), if quant == Quant::Fp8Token { self.shape[0] } else { 1 }];
        let outputs = [
            ("y", dtype, shape, self.keeps_plain()),
            ("residual_out", dtype, shape, self.gamma.is_some()),
            ("q", Dtype::F8_E4M3, shape, quant != Quant::None),
            ("scale", Dtype::F32, &scales[..], quant != Quant::None),
        ];
        let stack =
            |part: usize| ranks.iter().map(|parts| &parts[part][..]).collect::<Vec<_>>().concat();
        let stacked: Vec<_> = (0..outputs.len()).map(stack).collect();
        let mut tensors = Vec::new();
        for ((name, dtype, shape, wanted), bytes) in outputs.into_iter().zip(&stacked) {
            tensors.extend(wanted.then_some(Tensor { name, dtype, shape, bytes }));
        }
        let metadata = HashMap::from([("operation".into(), "all-reduce".into())]);
        tensors::write(&self.arguments.output, &tensors, metadata)
    }
}

fn bytes<T: Pod>(buffer: &Buffer<T>, stream: &Stream) -> Result<Vec<u8>> {
    Ok(bytemuck::cast_slice(&buffer.read(stream)?).to_vec())
}
