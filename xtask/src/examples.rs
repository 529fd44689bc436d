//! Runs the examples, each of which checks its own result.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{Features, program};
use crate::checkout::{target, workspace};
use crate::machine::{self, Driver};
use crate::process::{run, stdout_of};
use crate::tools;

pub const FAMILIES: [&str; 4] = ["all_reduce", "quantize", "mamba2", "plan"];

pub fn demo(example: &str) -> Result<()> {
    let mut cargo = Features { driver: Driver::real(), mpi: false }
        .ready_to_run()?
        .cargo("run", &["warpweld"])?;
    run(cargo.args(["--quiet", "--profile=quick", "--example", example]))
}

/// Runs the examples that `cargo xtask test` has built.
pub fn run_built(features: &Features) -> Result<()> {
    for example in FAMILIES {
        run(&mut features.command(target().join("debug/examples").join(example))?)?;
    }
    let mut own_kernel = features.command(target().join("debug/warpweld-own-kernel"))?;
    if tools::has_rust_source() {
        return run(own_kernel.env("RUST_SRC_PATH", tools::rust_source()));
    }
    let why = format!("building a user's kernel needs rust-src; {}", tools::INSTALL);
    ensure!(std::env::var_os("WARPWELD_SKIP_ONLY_GPU").is_none(), why);
    println!("skipped: {why}");
    Ok(())
}

/// The SmolLM2 example. It shares a workspace with warpweld-candle, so that other builds never see candle.
pub fn model_folder() -> PathBuf {
    workspace().join("examples/smollm2")
}

pub fn test_model() -> Result<()> {
    let mut driver = Driver::real();
    if driver.is_some() && stdout_of(Command::new("nvcc").arg("--version")).is_none() {
        println!("skipped: candle's CUDA tensors need the CUDA toolkit, with `nvcc` on the PATH");
        driver = None;
    }
    let features = Features { driver, mpi: machine::has_mpi() }.ready_to_run()?;
    let mut cargo = features.command(program())?;
    cargo.current_dir(model_folder()).args(["test", "--workspace", "--locked"]);
    cargo.args(features.names().map(|feature| format!("--features={feature}")));
    // With clippy as its compiler, the example's dependencies are built only once.
    cargo.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings");
    run(cargo.env("CARGO_TARGET_DIR", target().join("smollm2")))
}
