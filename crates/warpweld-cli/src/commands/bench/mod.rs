//! `warpweld bench`: the flags, sizes and table of nccl-tests.

mod rank;

use anyhow::{Result, anyhow, ensure};
use clap::{ValueEnum, value_parser};
use warpweld::{Bootstrap, Device, Element, bf16, f16};
use warpweld_reference::Storage;

use crate::devices::options::{DeviceOptions, Devices};
use crate::devices::ranks::Ranks;
use crate::devices::route::Route;
use crate::files::say;
use rank::{Measurement, Rank};

const DEFAULT_RANKS: usize = 2;
/// The default largest size on a GPU, and on the simulator, which is far slower.
const DEFAULT_END: [usize; 2] = [128 << 20, 64 << 10];

#[derive(clap::Args)]
pub struct Arguments {
    operation: Operation,
    /// The smallest size. K, M and G are powers of 1024.
    #[arg(short = 'b', long, value_parser = parse_size, default_value = "8")]
    minbytes: usize,
    /// The largest size [default: 128M, or 64K on the simulator].
    #[arg(short = 'e', long, value_parser = parse_size)]
    maxbytes: Option<usize>,
    /// Multiplies each size to get the next.
    #[arg(short = 'f', long, value_parser = value_parser!(u32).range(2..), default_value_t = 2)]
    stepfactor: u32,
    /// Adds this to each size, in place of the factor.
    #[arg(short = 'i', long, value_parser = parse_size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Timed calls for each size.
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..), default_value_t = 20)]
    iters: u32,
    /// Calls before those.
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 5)]
    warmup_iters: u32,
    /// Ranks in this process, which take the GPUs in turn [default: 2, or 1 under mpirun].
    #[arg(short = 'g', long)]
    ngpus: Option<usize>,
    /// Multiplies `-g`. Every rank has a thread of its own.
    #[arg(short = 't', long, default_value_t = 1)]
    nthreads: usize,
    /// The element type.
    #[arg(short = 'd', long, value_enum, default_value_t = Datatype::Float)]
    datatype: Datatype,
    /// The reduction.
    #[arg(short = 'o', long, value_parser = ["sum"], default_value = "sum")]
    op: String,
    /// With 0, results are not checked.
    #[arg(short = 'c', long, default_value_t = 1)]
    check: u32,
    /// Captures the timed calls in a graph, and replays it this many times.
    #[arg(short = 'G', long, default_value_t = 0)]
    cudagraph: u32,
    /// The row length of `fused`. Sizes are rounded down to whole rows, and up to one.
    #[arg(long, value_parser = value_parser!(u32).range(1..), default_value_t = 8192)]
    hidden: u32,
    #[command(flatten)]
    route: Route,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Operation {
    /// The plain sum.
    #[value(alias = "all_reduce")]
    AllReduce,
    /// The sum, a residual, RMSNorm and per-token FP8.
    Fused,
}

#[derive(Clone, Copy, ValueEnum)]
enum Datatype {
    #[value(alias = "f32")]
    Float,
    #[value(alias = "f16")]
    Half,
    #[value(alias = "bf16")]
    Bfloat16,
}

fn parse_size(text: &str) -> Result<usize> {
    let shift = match text.chars().last().map(|unit| unit.to_ascii_uppercase()) {
        Some('K') => 10,
        Some('M') => 20,
        Some('G') => 30,
        _ => 0,
    };
    let count: usize = text[..text.len() - usize::from(shift > 0)].parse()?;
    count.checked_mul(1 << shift).ok_or_else(|| anyhow!("it is too large"))
}

pub fn run(choice: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    ensure!(arguments.stepbytes != Some(0), "`--stepbytes` must not be zero");
    let (ranks, devices) = (Ranks::detect()?, arguments.route.devices(choice)?);
    let here = |default| arguments.ngpus.unwrap_or(default).saturating_mul(arguments.nthreads);
    ensure!(ranks.launched().is_none() || here(1) == 1, "under mpirun, each process is one rank");
    let count = ranks.launched().unwrap_or(here(DEFAULT_RANKS));
    let sweep = match arguments.datatype {
        Datatype::Float => sweep::<f32>,
        Datatype::Half => sweep::<f16>,
        Datatype::Bfloat16 => sweep::<bf16>,
    };
    let body = |device: &Device, bootstrap: &dyn Bootstrap| {
        sweep(arguments, &devices, device, bootstrap).map(|()| Vec::new())
    };
    ranks.run(&devices, count, body).map(drop)
}

fn sweep<T: Element + Storage>(
    arguments: &Arguments,
    devices: &Devices,
    device: &Device,
    bootstrap: &dyn Bootstrap,
) -> Result<()> {
    let first = arguments.minbytes;
    let default_end = DEFAULT_END[usize::from(device.info().simulated)].max(first);
    let last = arguments.maxbytes.unwrap_or(default_end);
    ensure!(first <= last, "`--minbytes` is {first}, which is more than `--maxbytes`, {last}");
    let shape_of = |bytes: usize| match (arguments.operation, arguments.hidden as usize) {
        (Operation::AllReduce, _) => [1, bytes / size_of::<T>()],
        (Operation::Fused, hidden) => [(bytes / size_of::<T>() / hidden).max(1), hidden],
    };
    let next = |&bytes: &usize| match arguments.stepbytes {
        Some(step) => bytes.checked_add(step),
        None => bytes.checked_mul(arguments.stepfactor as usize).map(|next| next.max(1)),
    };
    let mut rank = Rank::<T>::new(arguments, device, bootstrap, shape_of(last))?;
    let print = |line: String| if bootstrap.rank() == 0 { say(line) } else { Ok(()) };
    let ranks = bootstrap.size();
    print(format!("# {ranks} ranks on {}, {:?}", devices.describe(device), rank.transport()))?;
    if device.info().simulated {
        print("# These are the simulator's times, which say nothing about a GPU.".into())?;
    } else if ranks > devices.count() {
        print("# Ranks share a GPU, so these are not the times of a link.".into())?;
    }
    print(heading())?;

    let (mut previous, mut wrong, mut bus) = (None, 0, Vec::new());
    for bytes in std::iter::successors(Some(first), next).take_while(|&bytes| bytes <= last) {
        let shape = shape_of(bytes);
        if previous.replace(shape) == Some(shape) {
            continue;
        }
        let (count, datatype) = (shape[0] * shape[1], arguments.datatype.to_possible_value());
        let (bytes, datatype) =
            (count * size_of::<T>(), datatype.as_ref().map_or("", |d| d.get_name()));
        let mut line = format!("{bytes:12}{count:14}{datatype:>10}{:>8}{:8}", "sum", -1);
        for Measurement { microseconds, wrong: errors } in rank.measure(shape)? {
            let algorithm = bytes as f64 / microseconds.max(1e-3) / 1e3;
            let busbw = algorithm * 2.0 * (ranks - 1) as f64 / ranks as f64;
            let shown = errors.map_or("N/A".into(), |count| count.to_string());
            line += &format!(" {microseconds:8.2} {algorithm:7.2} {busbw:7.2} {shown:>6}");
            wrong += errors.unwrap_or(0);
            bus.push(busbw);
        }
        print(line)?;
    }
    print(format!(
        "# Out of bounds values : {wrong} {}",
        if wrong == 0 { "OK" } else { "FAILED" }
    ))?;
    print(format!("# Avg bus bandwidth    : {:.4}", bus.iter().sum::<f64>() / bus.len() as f64))?;
    ensure!(wrong == 0, "{wrong} values differ from the reference");
    Ok(())
}

fn heading() -> String {
    let row = |[size, count, kind, op, root]: [&str; 5], [time, alg, bus, wrong]: [&str; 4]| {
        let half = format!(" {time:>8} {alg:>7} {bus:>7} {wrong:>6}");
        format!("#{size:>11}{count:>14}{kind:>10}{op:>8}{root:>8}{half}{half}")
    };
    let names =
        row(["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]);
    let units = row(["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]);
    format!("#{:51}{:^32}{:^32}\n{names}\n{units}", "", "out-of-place", "in-place")
}
