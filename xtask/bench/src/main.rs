//! Times warpweld beside its peers: the other libraries that do the same work.
//!
//! All ranks share one GPU, so this measures the protocols and the kernels, and not NVLink. Each row's
//! result is checked against `warpweld-reference`. Runs are compared by the names of their families
//! and cases, so those names must not change.

mod all_reduce;
mod launch;
mod peer_library;
mod plan;
mod processes;
mod python;
mod quant;
mod report;
mod ssd;
mod timing;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use warpweld::Device;

use all_reduce::FlashInfer;
use quant::TensorRtLlm;

#[derive(Parser)]
struct Arguments {
    /// The folder of the peers' libraries, which `cargo xtask` builds.
    #[arg(long, default_value = ".")]
    peers: PathBuf,
    /// Leaves out the peers from PyTorch, which take minutes.
    #[arg(long)]
    without_torch: bool,
    /// Also writes the rows to this file.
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
    /// Runs only the rows whose family and case contain this text.
    filter: Option<String>,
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
    // Streams that share a hardware queue would run one after another.
    // SAFETY: no other thread exists yet, so none reads the environment.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let device = Device::cuda(0)?;
    let (peer, tensorrt_llm) =
        (FlashInfer::load(&arguments.peers)?, TensorRtLlm::load(&arguments.peers)?);
    let wanted = |name: &str| name.contains(arguments.filter.as_deref().unwrap_or_default());
    let bandwidth = timing::copy_bandwidth(&device)?;
    report::print_heading(&device, bandwidth);
    let mut rows = Vec::new();
    for case in all_reduce::cases() {
        let name = format!("{} {case}", case.family());
        if wanted(&name) {
            let row = all_reduce::measure(&device, case, peer.as_ref(), bandwidth);
            let row = row.map_err(|error| error.context(name))?;
            row.print();
            rows.push(row);
        }
    }
    for case in plan::cases() {
        let name = format!("{} {case}", plan::FAMILY);
        if wanted(&name) {
            let row = plan::measure(&device, case, bandwidth).context(name)?;
            row.print();
            rows.push(row);
        }
    }
    rows.extend(processes::measure(&wanted, !arguments.without_torch, bandwidth)?);
    let mut cases = quant::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let peers = (tensorrt_llm.as_ref(), !arguments.without_torch);
    rows.extend(quant::measure(&device, &cases, peers, bandwidth)?);
    let mut cases = ssd::cases();
    cases.retain(|case| wanted(&format!("{} {case}", case.family())));
    let peers = (!arguments.without_torch).then_some(&*arguments.peers);
    rows.extend(ssd::measure(&device, &cases, peers, bandwidth)?);
    rows.extend(launch::measure(&wanted)?);
    report::print_means(&rows);
    let write = |path| report::write_json(path, &arguments.commit, &device, &rows);
    arguments.json.as_deref().map_or(Ok(()), write)
}
