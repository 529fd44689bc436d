//! `warpweld run all-reduce`: sums the ranks' slices of a file's `x`, with an optional epilogue and
//! quantizer.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use warpweld::untyped::{AllReduceArgs, GatherResidualArgs, Residual, ResidualShard};
use warpweld::{Algorithm, Bootstrap, DType, Device, Group, Stream};

use crate::devices::epilogue::{Epilogue, EpilogueBuffers, EpilogueFlags};
use crate::devices::options::DeviceOptions;
use crate::devices::quantized::QuantizedBuffers;
use crate::devices::ranks::{Parts, Ranks};
use crate::devices::route::Route;
use crate::devices::tensor::DeviceTensor;
use crate::files::quantized::{FormatName, LayoutName, QuantizedSpec, Scope};
use crate::files::{Files, Input, Output, Paths, Tensor, file_dtype, say};

/// Operands that related operations have, and this one lacks. A file that has one is refused.
const UNSUPPORTED: &[&str] =
    &["reduce_op", "clamp", "row_counts", "input_scale", "zero_point", "smooth_scale"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    route: Route,
    #[command(flatten)]
    epilogue: EpilogueFlags,
    /// Added to the mean square or the variance. Defaults to the input's `eps`, or else 1e-6.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
    /// Writes `q` and `scale` in place of `y`.
    #[arg(long, value_enum, default_value_t = Quant::None)]
    quant: Quant,
    /// The order of the scales of `fp8-group` and `nvfp4`.
    #[arg(long, value_enum, default_value_t = LayoutName::Linear)]
    layout: LayoutName,
    /// With `row`, computes NVFP4's global scale for each token, in place of the input's `global_scale`.
    #[arg(long, value_enum, value_name = "SCOPE")]
    global_scale: Option<Scope>,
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

pub fn run(options: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let job = Job::read(&files.input, arguments)?;
    let (ranks, count) = (Ranks::detect()?, job.x.shape[0]);
    let devices = arguments.route.devices(options)?;
    let hosts = if ranks.launched().is_some() { "MPI processes" } else { "threads" };
    let gathered = ranks.run(&devices, count, |device, bootstrap| {
        if bootstrap.rank() == 0 {
            say(format!("{count} ranks as {hosts} on {}", devices.describe(device)))?;
        }
        job.run_rank(device, bootstrap)
    })?;
    gathered.map_or(Ok(()), |parts| job.write(&files, &parts))
}

/// The checked operands, on the host. Those that are bytes have been converted to `dtype`.
struct Job<'a> {
    arguments: &'a Arguments,
    x: Tensor<'a>,
    dtype: DType,
    /// One rank's `[tokens, hidden]`.
    shape: [usize; 2],
    /// The bytes of `x`, which are those of every rank's input in turn.
    addends: Cow<'a, [u8]>,
    epilogue: Epilogue<'a>,
    /// How one rank's `y` is quantized, if it is.
    quantized: Option<QuantizedSpec>,
    /// The encode scale of static FP8, or NVFP4's global scale unless that is computed.
    multiplier: Option<f32>,
}

/// One rank's operands, on its device.
struct Operands {
    x: DeviceTensor,
    epilogue: EpilogueBuffers,
    y: Option<DeviceTensor>,
    quantized: Option<QuantizedBuffers>,
}

impl<'a> Job<'a> {
    fn read(input: &'a Input, arguments: &'a Arguments) -> Result<Self> {
        let x = input.required("x")?;
        let dtype = x.compute_dtype(&[DType::Bf16, DType::F16, DType::F32])?;
        let shape @ [tokens, hidden] = rank_shape(x)?;
        ensure!(
            hidden > 0 || tokens == 0 || arguments.quant != Quant::Fp8Token,
            "`x` has shape {:?}, and an empty row has no scale",
            x.shape
        );
        let flags = (&arguments.epilogue, arguments.eps);
        let epilogue = Epilogue::read(input, flags, dtype, [&x.shape[1..], &shape])?.keeping_z();
        let multiplier = match arguments.quant {
            Quant::Fp8 => Some(input.required_scale("multiplier").context("`--quant fp8`")?),
            Quant::Nvfp4 if arguments.global_scale == Some(Scope::Row) => None,
            Quant::Nvfp4 => input.scale("global_scale")?.or(Some(1.0)),
            _ => None,
        };
        let computed = if arguments.global_scale.is_some() { &["global_scale"][..] } else { &[] };
        input.refuse_unread(&[UNSUPPORTED, Epilogue::DEPENDENT, computed].concat())?;
        Ok(Self {
            arguments,
            x,
            dtype,
            shape,
            quantized: quantized_spec(arguments, shape)?,
            addends: x.bytes_as(file_dtype(dtype))?,
            epilogue,
            multiplier,
        })
    }

    fn stores_y(&self) -> bool {
        self.arguments.quant == Quant::None || self.arguments.keep_plain
    }

    /// Returns the bytes of `y`, `residual_out`, `q`, `scale` and `global_scale`. Those that the call
    /// lacks are empty.
    fn run_rank(&self, device: &Device, bootstrap: &dyn Bootstrap) -> Result<Parts> {
        let stream = device.stream()?;
        let options = self.arguments.route.options(self.dtype, self.shape)?;
        let mut group = Group::new(device, bootstrap, &options)?;
        let mut operands = self.upload(device, &mut group, bootstrap, &stream)?;
        // No rank may still be allocating when another's kernel waits for it.
        bootstrap.all_gather(&[0]).map_err(|error| anyhow!(error))?;
        self.launch(&mut group, &mut operands, &stream)?;
        group.synchronize(&stream)?;

        let Operands { y, epilogue, quantized, .. } = &operands;
        let read =
            |tensor: Option<&DeviceTensor>| tensor.map_or(Ok(Vec::new()), |it| it.read(&stream));
        Ok(vec![
            read(y.as_ref())?,
            epilogue.download_z(&stream)?.map_or(Vec::new(), |z| z.bytes),
            read(quantized.as_ref().map(|buffers| &buffers.codes))?,
            quantized.as_ref().map_or(Ok(Vec::new()), |buffers| buffers.read_scales(&stream))?,
            read(quantized.as_ref().map(|buffers| &buffers.multipliers))?,
        ])
    }

    fn upload(
        &self,
        device: &Device,
        group: &mut Group,
        bootstrap: &dyn Bootstrap,
        stream: &Stream,
    ) -> Result<Operands> {
        let Self { dtype, shape, .. } = *self;
        let mut allocator = self.arguments.route.allocator(device, group, bootstrap);
        let quantized = self.quantized.as_ref().map(|spec| {
            let mut buffers = QuantizedBuffers::new(
                device,
                spec,
                &shape,
                self.multiplier.as_ref().map(std::slice::from_ref),
            )?;
            buffers.codes = allocator.zeros(buffers.codes.dtype(), buffers.codes.shape())?;
            anyhow::Ok(buffers)
        });
        let rank_bytes = self.addends.len() / bootstrap.size();
        let x = &self.addends[bootstrap.rank() * rank_bytes..][..rank_bytes];
        Ok(Operands {
            quantized: quantized.transpose()?,
            x: allocator.upload(stream, dtype, &shape, x)?,
            y: self.stores_y().then(|| allocator.zeros(dtype, &shape)).transpose()?,
            epilogue: self.epilogue.upload(device)?,
        })
    }

    /// Under `--algorithm two-shot` a residual is sharded, and gathered again for the output.
    fn launch(&self, group: &mut Group, operands: &mut Operands, stream: &Stream) -> Result<()> {
        let Operands { x, epilogue, y, quantized } = operands;
        let algorithm = self.arguments.route.algorithm();
        let steps = epilogue.args()?;
        let mut shard = match &steps.residual {
            Some(Residual::InPlace(residual)) if algorithm == Algorithm::TwoShot => {
                Some(ResidualShard::new(group, residual)?)
            }
            _ => None,
        };

        let mut args = AllReduceArgs::new(x.tensor()?);
        (args.algorithm, args.epilogue, args.residual_shard) = (algorithm, steps, shard.as_mut());
        args.epilogue.output = y.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
        args.quantized = quantized.as_mut().map(QuantizedBuffers::tensor_mut).transpose()?;
        args.launch(group, stream)?;

        if let (Some(Residual::InPlace(residual)), Some(shard)) =
            (epilogue.args()?.residual, &mut shard)
        {
            GatherResidualArgs::new(residual, shard).launch(group, stream)?;
        }
        Ok(())
    }

    /// Stacks the ranks' results along a first axis. A file with `q` is one that `run dequantize` reads.
    fn write(&self, files: &Files, ranks: &[Parts]) -> Result<()> {
        let stacked = |part: usize, name, dtype, shape: &[usize]| {
            let bytes = ranks.iter().map(|parts| &parts[part][..]).collect::<Vec<_>>().concat();
            Output { name, dtype, shape: shape.into(), bytes }
        };
        let (mut outputs, mut metadata) = (Vec::new(), HashMap::new());
        outputs.extend(self.stores_y().then(|| stacked(0, "y", self.dtype, self.x.shape)));
        outputs
            .extend(self.epilogue.z_dtype().map(|z| stacked(1, "residual_out", z, self.x.shape)));
        if let Some(own) = &self.quantized {
            // Other layouts than the linear one pad each rank's tokens as one matrix.
            let is_linear = own.layout == LayoutName::Linear;
            let rank_shape = if is_linear { &self.x.shape[1..] } else { &self.shape };
            let all = QuantizedSpec { shape: [&[ranks.len()], rank_shape].concat(), ..*own };
            let scales_shape = if is_linear && !all.format().is_static() {
                all.scales_shape()?
            } else {
                vec![ranks.len(), own.scales_shape()?[0]]
            };
            outputs.push(stacked(2, "q", all.codes_dtype(), &all.codes_shape()?));
            outputs.push(stacked(3, "scale", all.scales_dtype(), &scales_shape));
            outputs.extend((own.format == FormatName::Nvfp4).then(|| match self.multiplier {
                Some(given) => Output::scalar("global_scale", given),
                None => {
                    stacked(4, "global_scale", DType::F32, &all.global_scales_shape(Scope::Row))
                }
            }));
            metadata = all.metadata();
        }
        metadata.insert("operation".into(), "all-reduce".into());
        files.write_outputs(&outputs, metadata)
    }
}

/// One rank's `[tokens, hidden]`. All axes of `x` between the first and the last count as tokens.
fn rank_shape(x: Tensor<'_>) -> Result<[usize; 2]> {
    match x.shape {
        [0, _, _, ..] => bail!("`x` has shape {:?}, which leaves no rank", x.shape),
        [_, tokens @ .., hidden] if !tokens.is_empty() => {
            Ok([tokens.iter().copied().fold(1, usize::saturating_mul), *hidden])
        }
        _ => bail!("`x` has shape {:?}, but [ranks, tokens, hidden] is needed", x.shape),
    }
}

/// How one rank's `y` is quantized. A shape or a layout that the format cannot have is refused here,
/// before any device is opened.
fn quantized_spec(arguments: &Arguments, shape: [usize; 2]) -> Result<Option<QuantizedSpec>> {
    let Arguments { quant, layout, global_scale, .. } = *arguments;
    ensure!(
        layout == LayoutName::Linear || matches!(quant, Quant::Fp8Group | Quant::Nvfp4),
        "`--layout` is for `--quant fp8-group` and `--quant nvfp4`"
    );
    ensure!(
        global_scale.is_none_or(|scope| quant == Quant::Nvfp4 && scope != Scope::Entry),
        "`--global-scale` is for `--quant nvfp4`, and is `tensor` or `row`"
    );
    let Some(format) = quant.format() else { return Ok(None) };
    let scope = global_scale.unwrap_or(Scope::Tensor);
    let spec = QuantizedSpec { scope, ..QuantizedSpec::new(format, layout, &shape) };
    spec.codes_shape()?;
    spec.scales_shape()?;
    Ok(Some(spec))
}
