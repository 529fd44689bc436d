//! Times warpweld beside its peers. The ranks are streams of one GPU, so this measures the
//! protocols and the kernels, and not NVLink.

mod all_reduce;
mod flashinfer;
mod operands;
mod report;
mod timing;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use warpweld::Device;

use flashinfer::FlashInfer;

#[derive(Parser)]
struct Arguments {
    /// The library that `cargo xtask` built from flashinfer.cu.
    #[arg(long)]
    flashinfer: Option<PathBuf>,
    /// Also writes the rows to this file.
    #[arg(long)]
    json: Option<PathBuf>,
    /// The commit to name in that file.
    #[arg(long, default_value = "unknown")]
    commit: String,
    /// Runs only the rows whose family and case contain this.
    filter: Option<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // SAFETY: there is no other thread yet. Streams that share a connection would run in turn.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let device = Device::cuda(0)?;
    let peer = arguments.flashinfer.as_deref().map(FlashInfer::load).transpose()?;
    let bandwidth = timing::copy_bandwidth(&device)?;
    report::print_heading(&device, bandwidth);
    let mut rows = Vec::new();
    for case in all_reduce::cases() {
        let name = format!("{} {case}", case.family());
        if name.contains(arguments.filter.as_deref().unwrap_or_default()) {
            let row = all_reduce::measure(&device, case, peer.as_ref(), bandwidth);
            let row = row.map_err(|error| error.context(name))?;
            row.print();
            rows.push(row);
        }
    }
    report::print_means(&rows);
    let write = |path| report::write_json(path, &arguments.commit, &device, &rows);
    arguments.json.as_deref().map_or(Ok(()), write)
}
