//! `warpweld plan`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Subcommand, ValueEnum};
use safetensors::Dtype;
use warpweld::plan::{ExecutorOptions, Packet, Plan, Reducible};
use warpweld::{Bootstrap, Device, Group, GroupOptions, bf16, f16};

use crate::devices::options::DeviceOptions;
use crate::devices::ranks::{Parts, Ranks};
use crate::devices::route::TransportName;
use crate::files::say;
use crate::files::{Destination, Files, Paths, Tensor};

/// What a plan cannot do with its collective, or fixes by its own ops.
const UNSUPPORTED: &[&str] = &["gamma", "beta", "residual", "reduce_op", "root"];

#[derive(Subcommand)]
pub enum Action {
    /// Proves that a plan cannot hang or race, and computes its collective if it names a known
    /// one. It needs no device.
    Check {
        /// A JSON file, in either format.
        plan: PathBuf,
    },
    /// Checks a plan, and runs it on `x`, whose first axis is the ranks. Writes each rank's output,
    /// stacked, as `y`.
    Run(Arguments),
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A JSON file, in either format.
    plan: PathBuf,
    #[command(flatten)]
    paths: Paths,
    /// How wide the accesses to packets are.
    #[arg(long, value_enum, default_value_t = PacketName::Ll16)]
    packet: PacketName,
    /// Receives the time of each op, as a Chrome trace.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// `multicast` runs switch channels on the switch, which sums in no promised order.
    #[arg(long, value_enum, default_value_t = TransportName::Auto)]
    transport: TransportName,
}

#[derive(Clone, Copy, ValueEnum)]
enum PacketName {
    Ll8,
    Ll16,
}

pub fn run(choice: &DeviceOptions, action: &Action) -> Result<()> {
    match action {
        Action::Check { plan } => describe(&load(plan)?),
        Action::Run(arguments) => {
            let job = Job::read(arguments)?;
            match job.files.input.required("x")?.working_type() {
                Dtype::I32 => job.run::<i32>(choice),
                Dtype::U32 => job.run::<u32>(choice),
                Dtype::F16 => job.run::<f16>(choice),
                Dtype::BF16 => job.run::<bf16>(choice),
                Dtype::F32 => job.run::<f32>(choice),
                other => bail!("`x` has type {other}, but I32, U32, F16, BF16 or F32 is needed"),
            }
        }
    }
}

fn load(path: &Path) -> Result<Plan> {
    Plan::from_file(path).with_context(|| path.display().to_string())
}

fn describe(plan: &Plan) -> Result<()> {
    let (name, collective, ranks, blocks) =
        (plan.name(), plan.collective(), plan.ranks(), plan.blocks());
    let place = if plan.is_in_place() { "in place" } else { "out of place" };
    let sizes = match plan.message_sizes().into_inner() {
        (0, u64::MAX) => "any size".into(),
        (least, u64::MAX) => format!("{least} bytes or more"),
        (least, most) => format!("{least} to {most} bytes"),
    };
    let verdict = match (plan.is_result_checked(), plan.size_limit()) {
        (false, _) => "cannot hang or race",
        (true, Some(_)) => "is sound at some sizes only",
        (true, None) => "is sound",
    };
    say(format!(
        "{name:?} {verdict}: {collective}, {place}, on {ranks} ranks with up to {blocks} blocks each"
    ))?;
    say_if_unchecked(plan)?;
    say(format!(
        "messages: {sizes}, with no padding for inputs of a multiple of {}",
        plan.input_multiple()
    ))?;
    plan.size_limit().map(say).transpose()?;
    say(format!("added: {}", plan.additions()))?;
    say("checked on the CPU, with no device")
}

fn say_if_unchecked(plan: &Plan) -> Result<()> {
    if plan.is_result_checked() {
        return Ok(());
    }
    say("the result was not checked: the plan's `collective` is none of allreduce, allgather, \
         reducescatter, alltoall, sendrecv and broadcast")
}

struct Job<'a> {
    arguments: &'a Arguments,
    plan: Plan,
    files: Files,
    trace_file: Option<Destination>,
    /// Every rank gets the same.
    trace: OnceLock<String>,
}

impl<'a> Job<'a> {
    fn read(arguments: &'a Arguments) -> Result<Self> {
        let Arguments { plan, paths, trace, .. } = arguments;
        let files = paths.open(Some(plan))?;
        let trace_file = trace.as_ref().map(|path| Destination::new(path, [&**plan, &paths.input]));
        let trace_file = trace_file.transpose()?;
        ensure!(
            !trace_file.as_ref().is_some_and(|trace| trace.is_same_as(&files.output)),
            "`--trace` and `--output` are the same file"
        );
        Ok(Self { arguments, plan: load(plan)?, files, trace_file, trace: OnceLock::new() })
    }

    fn run<T: Reducible>(&self, choice: &DeviceOptions) -> Result<()> {
        let (count, x) = (self.plan.ranks(), self.files.input.required("x")?);
        let (shape, dtype) = (x.shape, x.working_type());
        ensure!(
            shape.len() >= 2 && shape[0] == count,
            "`x` has shape {shape:?}, but the plan needs [{count}, elements]: a row for each rank"
        );
        self.files.input.refuse_unread(UNSUPPORTED)?;
        let rows = x.bytes_as(dtype)?;
        let input_len = rows.len() / count / size_of::<T>();
        let len = self.plan.output_len(input_len).context("a row of `x`")?;
        let ranks = Ranks::detect()?;
        let devices = choice.resolve_with(self.arguments.transport == TransportName::Multicast)?;
        let hosts = if ranks.launched().is_some() { "MPI processes" } else { "threads" };
        let gathered = ranks.run(&devices, count, |device, bootstrap| {
            if bootstrap.rank() == 0 {
                say(format!("{count} ranks as {hosts} on {}", devices.describe(device)))?;
                say_if_unchecked(&self.plan)?;
                self.plan.size_limit().map(say).transpose()?;
            }
            self.run_rank::<T>(device, bootstrap, &rows, len)
        })?;
        let Some(parts) = gathered else { return Ok(()) };
        if let Some((file, trace)) = self.trace_file.as_ref().zip(self.trace.get()) {
            file.write(trace.as_bytes())?;
        }
        let shape = if len == input_len { shape } else { &[count, len] };
        let y = Tensor { name: "y", dtype, shape, bytes: &parts.concat().concat() };
        self.files.write(&[y], HashMap::new())
    }

    fn run_rank<T: Reducible>(
        &self,
        device: &Device,
        bootstrap: &dyn Bootstrap,
        rows: &[u8],
        len: usize,
    ) -> Result<Parts> {
        let Arguments { packet, trace, transport, .. } = self.arguments;
        let row = rows.len() / bootstrap.size();
        let x: Vec<T> = bytemuck::pod_collect_to_vec(&rows[bootstrap.rank() * row..][..row]);
        let (stream, x, mut y) = (device.stream()?, device.upload(&x)?, device.zeros::<T>(len)?);
        let mut group =
            Group::new(device, bootstrap, &transport.apply(GroupOptions::new::<f32>(1, 1)))?;
        let options = ExecutorOptions::new(row.max(len * size_of::<T>())).trace(trace.is_some());
        let mut executor = group.executor(bootstrap, std::slice::from_ref(&self.plan), &options)?;
        let packet = match packet {
            PacketName::Ll8 => Packet::Ll8,
            PacketName::Ll16 => Packet::Ll16,
        };
        let call = group.execute(&mut executor, x.view([x.len()])?, y.view_mut([len])?);
        call.packet(packet).launch(&stream)?;
        group.synchronize(&stream)?;
        // No rank may free memory while another's kernel still needs its proxy.
        bootstrap.all_gather(&[0]).map_err(|error| anyhow!(error))?;
        if trace.is_some() {
            let trace = executor.chrome_trace(bootstrap, &stream)?;
            self.trace.get_or_init(|| trace);
        }
        Ok(vec![bytemuck::pod_collect_to_vec(&y.read(&stream)?)])
    }
}
