//! Times warpweld beside its peers: the other libraries that do the same work.
//!
//! All ranks share one GPU, so this measures the protocols and the kernels, and not NVLink. Each row's
//! result is checked against `warpweld-reference`. Runs are compared by the names of their families
//! and cases, so those names must not change.

mod all_reduce;
mod epilogue;
mod formats;
mod launch;
mod layer;
mod peer_library;
mod plan;
mod processes;
mod profile;
mod python;
mod quant;
mod recurrent;
mod report;
mod timing;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use warpweld::Device;

use all_reduce::FlashInfer;
use quant::TensorRtLlm;
use report::{JsonFile, Table};

#[derive(Parser)]
struct Arguments {
    /// The folder of the peers' libraries, which `cargo xtask` builds.
    #[arg(long, default_value = ".")]
    peers: PathBuf,
    /// Leaves out the peers from PyTorch, which take minutes.
    #[arg(long)]
    without_torch: bool,
    /// Gives torch.compile this long for the `layer` families. Rows that it has not reached by then say so.
    #[arg(long, default_value_t = 600)]
    torch_seconds: u32,
    /// Times nothing, and compiles the peers of the `ssd` and `delta` families into Triton's cache on disk.
    /// Other work may use the GPU meanwhile.
    #[arg(long, conflicts_with_all = ["json", "without_torch"])]
    compile_peers: bool,
    /// Leaves out other projects' kernels, and follows each timing with a few calls in a range for
    /// `ncu --replay-mode app-range`. A row that is compared with another call of ours has its own range first.
    #[arg(long, conflicts_with = "compile_peers")]
    profile: bool,
    /// Also writes the rows to this file, each as soon as it is done.
    #[arg(long)]
    json: Option<PathBuf>,
    /// The commit to name in that file.
    #[arg(long, default_value = "unknown")]
    commit: String,
    /// Runs as one rank of a job that this program started.
    #[cfg(feature = "mpi")]
    #[arg(long, hide = true)]
    as_rank: bool,
    /// Runs as the child process of the `launch` family.
    #[arg(long, hide = true)]
    time_launches: bool,
    /// Runs only the rows whose family and case contain one of these texts.
    filters: Vec<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    #[cfg(feature = "mpi")]
    if arguments.as_rank {
        return processes::rank::run();
    }
    if arguments.time_launches {
        return launch::time_launches();
    }
    let Arguments { peers: folder, filters, json, commit, .. } = &arguments;
    let libraries = (!arguments.profile).then_some(&**folder);
    let with_torch = !arguments.without_torch && !arguments.profile;
    let wanted = |name: &str| filters.is_empty() || filters.iter().any(|text| name.contains(text));
    let mut recurrent_cases = recurrent::cases();
    recurrent_cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    if arguments.compile_peers {
        return recurrent::compile_peers(folder, &recurrent_cases);
    }
    // Streams that share a hardware queue would run one after another.
    // SAFETY: no other thread exists yet, so none reads the environment.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let device = Device::cuda(0)?;
    let (peer, tensorrt_llm) = match libraries {
        Some(folder) => (FlashInfer::load(folder)?, TensorRtLlm::load(folder)?),
        None => (None, None),
    };
    if arguments.profile {
        profile::enable()?;
    }
    let file = json.as_ref().map(|path| JsonFile::create(path, commit, &device));
    let mut table = Table::new(file.transpose()?);
    let bandwidth = timing::copy_bandwidth(&device)?;
    report::print_heading(&device, bandwidth);

    let mut cases = all_reduce::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let outcome = all_reduce::measure(&device, &cases, peer.as_ref(), bandwidth, &mut table);
    table.note_failure("the all-reduce", outcome);
    for case in plan::cases().into_iter().filter(|case| wanted(&format!("{} {case}", plan::FAMILY)))
    {
        table.add(plan::FAMILY, case, plan::measure(&device, case, bandwidth));
    }
    let mut cases = epilogue::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let outcome = epilogue::measure(&device, &cases, bandwidth, &mut table);
    table.note_failure("the epilogues", outcome);
    let outcome = match arguments.profile {
        true => processes::mark_ranges(&device, &wanted),
        false => processes::measure(&wanted, with_torch, bandwidth, &mut table),
    };
    table.note_failure("ranks as processes", outcome);

    let mut cases = quant::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let tensorrt_llm = tensorrt_llm.as_ref();
    let peers = (tensorrt_llm, with_torch);
    let outcome = quant::measure(&device, &cases, peers, bandwidth, &mut table);
    table.note_failure("the quantizers", outcome);
    let mut cases = layer::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let torch_seconds = with_torch.then_some(arguments.torch_seconds);
    let peers = layer::Peers { folder: libraries, tensorrt_llm, torch_seconds };
    let outcome = layer::measure(&device, &cases, &peers, bandwidth, &mut table);
    table.note_failure("the norms and activations", outcome);

    let peers = with_torch.then_some(&**folder);
    let outcome = recurrent::measure(&device, &recurrent_cases, peers, bandwidth, &mut table);
    table.note_failure("the recurrent layers' peers", outcome);
    let outcome = launch::measure(&wanted, &mut table);
    table.note_failure("the launches", outcome);
    table.finish()
}
