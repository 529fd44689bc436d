//! `warpweld run moe-finalize`: sums each token's experts, on one device or as the input of an all-reduce,
//! with an optional epilogue and quantizer.

use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use warpweld::untyped::{AllReduceArgs, MoeFinalizeArgs};
use warpweld::{Bootstrap, Device, Group};

use crate::devices::epilogue::{Epilogue, EpilogueFlags};
use crate::devices::experts::Experts;
use crate::devices::options::DeviceOptions;
use crate::devices::quantizer::{Quantizer, QuantizerFlags};
use crate::devices::ranks::Ranks;
use crate::devices::route::Route;
use crate::devices::tensor::DeviceTensor;
use crate::files::quantized::FormatName;
use crate::files::{Input, Output, Paths, say};

/// Operands that related operations have, and this one lacks. A file that has one is refused.
const UNSUPPORTED: &[&str] = &["reduce_op", "row_counts", "input_scale", "expert_bias", "topk_ids"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    /// Takes the first axis of `x` as the ranks, and sums their results.
    #[arg(long)]
    all_reduce: bool,
    #[command(flatten)]
    route: Route,
    #[command(flatten)]
    epilogue: EpilogueFlags,
    /// Added to the mean square or the variance. Defaults to the input's `eps`, or else 1e-6.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
    /// Writes `q` and `scale` in place of `y`.
    #[arg(long, value_enum, value_name = "FORMAT")]
    quant: Option<FormatName>,
    #[command(flatten)]
    quantizer: QuantizerFlags,
    /// Writes `y` beside `q`.
    #[arg(long, requires = "quant")]
    keep_plain: bool,
}

pub fn run(options: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    ensure!(
        arguments.all_reduce || !arguments.route.is_given(),
        "`--algorithm`, `--transport` and `--symmetric` need `--all-reduce`"
    );
    let files = arguments.paths.open(None)?;
    let job = Job::read(&files.input, arguments)?;
    let outputs = if arguments.all_reduce {
        job.over_ranks(options)?
    } else {
        Some(job.run(&options.open_one()?, None)?)
    };
    let mut metadata = job.quantizer.as_ref().map(Quantizer::metadata).unwrap_or_default();
    metadata.insert("operation".into(), "moe-finalize".into());
    outputs.map_or(Ok(()), |outputs| files.write_outputs(&outputs, metadata))
}

/// The checked operands, on the host.
struct Job<'a> {
    arguments: &'a Arguments,
    experts: Experts<'a>,
    epilogue: Epilogue<'a>,
    quantizer: Option<Quantizer>,
}

impl<'a> Job<'a> {
    fn read(input: &'a Input, arguments: &'a Arguments) -> Result<Self> {
        let experts = Experts::read(input, arguments.all_reduce)?;
        let (flags, shape) = ((&arguments.epilogue, arguments.eps), &experts.shape[..]);
        let epilogue = Epilogue::read(input, flags, experts.dtype, [shape; 2])?;
        let quantizer = arguments.quantizer.read(input, arguments.quant, shape)?;
        ensure!(
            !(arguments.all_reduce && quantizer.as_ref().is_some_and(Quantizer::measures_input)),
            "`--all-reduce` cannot compute a global scale for several rows; give the input a \
             `global_scale`, or give `--global-scale row`"
        );
        let of_quantizer = quantizer.as_ref().map_or(vec!["clamp"], Quantizer::unsupported);
        input.refuse_unread(&[UNSUPPORTED, Epilogue::DEPENDENT, &of_quantizer].concat())?;
        Ok(Self { arguments, experts, epilogue, quantizer })
    }

    /// Returns the results of rank 0, in that rank's process.
    fn over_ranks(&self, options: &DeviceOptions) -> Result<Option<Vec<Output>>> {
        let (devices, count) = (self.arguments.route.devices(options)?, self.experts.ranks);
        let first = OnceLock::new();
        Ranks::detect()?.run(&devices, count, |device, bootstrap| {
            let outputs = self.run(device, Some(bootstrap))?;
            if bootstrap.rank() == 0 {
                say(format!("{count} ranks on {}", devices.describe(device)))?;
                first.get_or_init(|| outputs);
            }
            Ok(Vec::new())
        })?;
        Ok(first.into_inner())
    }

    /// Runs the call on one device, which is a rank if there is a `bootstrap`.
    fn run(&self, device: &Device, bootstrap: Option<&dyn Bootstrap>) -> Result<Vec<Output>> {
        let (Experts { dtype, shape, .. }, route) = (&self.experts, &self.arguments.route);
        let (stream, options) = (device.stream()?, route.options(*dtype, *shape)?);
        let join =
            |bootstrap| Group::new(device, bootstrap, &options).map(|group| (group, bootstrap));
        let mut rank = bootstrap.map(join).transpose()?;
        let experts = self.experts.upload(device, bootstrap.map_or(0, Bootstrap::rank))?;
        let mut epilogue = self.epilogue.upload(device)?;
        let mut quantized = self.quantizer.as_ref().map(|it| it.upload(device)).transpose()?;
        let mut y = match &mut rank {
            _ if quantized.is_some() && !self.arguments.keep_plain => None,
            Some((group, bootstrap)) => {
                Some(route.allocator(device, group, *bootstrap).zeros(*dtype, shape)?)
            }
            None => Some(DeviceTensor::zeros(device, *dtype, shape)?),
        };

        let (experts, mut steps) = (experts.args()?, epilogue.args()?);
        steps.output = y.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
        let mut to = quantized.as_mut().map(|it| it.tensor_mut()).transpose()?;
        if let Some(mut batch) = to.take() {
            // A quantizer's buffers are a batch, here of one entry.
            let matrix = batch.codes.shape()[1..].to_vec();
            batch.codes = batch.codes.reshape(&matrix)?;
            to = Some(batch);
        }
        if let Some((group, bootstrap)) = &mut rank {
            // No rank may still be allocating when another's kernel waits for it.
            bootstrap.all_gather(&[0]).map_err(|error| anyhow!(error))?;
            let mut args = AllReduceArgs::of_experts(&experts);
            (args.epilogue, args.quantized, args.algorithm) = (steps, to, route.algorithm());
            args.launch(group, &stream)?;
            group.synchronize(&stream)?;
        } else {
            let mut args = MoeFinalizeArgs::new(experts);
            (args.epilogue, args.quantized) = (steps, to);
            args.launch(device, &stream)?;
        }

        let mut outputs = Vec::from_iter(y.map(|y| y.download("y", &stream)).transpose()?);
        outputs.extend(epilogue.download_z(&stream)?);
        outputs.extend(quantized.map(|it| it.download(&stream)).transpose()?.into_iter().flatten());
        Ok(outputs)
    }
}
