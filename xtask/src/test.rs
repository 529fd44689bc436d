//! `cargo xtask test`: runs the unit tests, the doc-tests, the examples and the device suite.

use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::cargo::Features;
use crate::process::run;
use crate::{checkout, examples, tools};

pub fn all(suite_arguments: &[String]) -> Result<()> {
    let features = Features::detect().ready_to_run()?;
    run(features.on_workspace("build")?.args(["--lib", "--bins", "--tests", "--examples"]))?;
    let suite = || -> Result<Command> {
        let mut suite = features.command(checkout::target().join("debug/warpweld-suite"))?;
        suite.env("WARPWELD_CUDA_INCLUDE", tools::cuda_include());
        Ok(suite)
    };
    if !suite_arguments.is_empty() {
        return run(suite()?.args(suite_arguments));
    }
    let units = run(features.on_workspace("test")?.arg("--no-fail-fast"));
    let own = run(Features::NONE.cargo("test", &["xtask"])?.args(["--quiet", "--profile=quick"]));
    let examples = examples::run_built(&features);
    // A simulator uses one core, so two halves of the suite run in parallel.
    let (mut first, mut second) = (suite()?, suite()?);
    let (first, second) = std::thread::scope(|scope| {
        let second =
            scope.spawn(|| second.args(["--skip", "sim/"]).stderr(Stdio::inherit()).output());
        (run(first.arg("sim/")), second.join())
    });
    let second = second.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    print!("\n{}", String::from_utf8_lossy(&second.stdout));
    println!("not run here: `cargo xtask model` and `cargo xtask installs`, which download");
    ensure!(second.status.success(), "the second half of the suite failed");
    units.and(own).and(examples).and(first)
}
