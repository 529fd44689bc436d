//! The options of `cargo xtask bench`, and its steps.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{compare, peers, plots, python};
use crate::cargo::Features;
use crate::checkout::commit;
use crate::machine::Driver;
use crate::process;

#[derive(clap::Args)]
#[group(id = "bench options")]
pub struct Options {
    /// Also writes the rows to this file, and a plot of each family beside it.
    #[arg(long)]
    json: Option<PathBuf>,
    /// Times nothing, and draws the plots of the rows in this file.
    #[arg(long, value_name = "JSON", conflicts_with_all = ["json", "filters"])]
    draw: Option<PathBuf>,
    /// Times nothing, and prints each family's change between the runs in these two files.
    #[arg(long, num_args = 2, value_names = ["BEFORE", "AFTER"], conflicts_with_all = ["json", "draw", "filters"])]
    compare: Option<Vec<PathBuf>>,
    /// Runs only the rows whose family and case contain one of these texts.
    filters: Vec<String>,
    #[command(flatten)]
    peers: peers::Options,
}

pub fn run(options: &Options) -> Result<()> {
    match options {
        Options { draw: Some(json), .. } => draw(json),
        Options { compare: Some(runs), .. } => compare::print(&runs[0], &runs[1]),
        Options { json, .. } => {
            measure(options)?;
            json.as_deref().map_or(Ok(()), draw)
        }
    }
}

fn measure(Options { json, filters, peers, .. }: &Options) -> Result<()> {
    let driver = Driver::real();
    ensure!(driver.is_some(), "there is no CUDA driver; take `cargo xtask bundle` to a GPU host");
    let features = Features { driver, mpi: false }.ready_to_run()?;
    // The `launch` family preloads the mock driver.
    process::run(features.cargo("build", &["warpweld-mock-driver"])?.arg("--release"))?;
    let mut cargo = features.cargo("run", &["warpweld-bench"])?;
    cargo.args(["--release", "--", "--commit", &commit()]).args(filters);
    if let Some(json) = json {
        cargo.arg("--json").arg(std::path::absolute(json)?);
    }
    peers::build(peers);
    process::run(cargo.arg("--peers").arg(peers.folder()))?;
    python::measure(filters, &peers.folder(), json.as_deref())
}

fn draw(json: &Path) -> Result<()> {
    println!("furthest behind their peer or floor:\n  {}", plots::draw(json)?.join("\n  "));
    Ok(())
}
