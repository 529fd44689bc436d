//! `cargo xtask test`: runs the unit tests, the doc-tests, the examples, the device suite and the
//! Python package's tests.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::cargo::Features;
use crate::process::run;
use crate::python::{self, Python};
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
    let wheel = Python::for_tests().map(|python| python.install_wheel("dev"));
    // A simulator uses one core, so the suite's tests on it run beside all the others.
    let (mut simulated, mut others) = (suite()?, vec![suite()?]);
    others[0].args(["--skip", "sim/"]);
    if let Ok(Ok(wheel)) = &wheel {
        others.push(wheel.pytest()?);
    }
    let (simulated, others) = std::thread::scope(|scope| {
        let output = |command: &mut Command| command.stderr(Stdio::inherit()).output();
        let others =
            scope.spawn(move || others.iter_mut().map(output).collect::<io::Result<Vec<_>>>());
        (run(simulated.arg("sim/")), others.join())
    });
    let others = others.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    others.iter().for_each(|other| print!("\n{}", String::from_utf8_lossy(&other.stdout)));
    let wheel = wheel.map_or_else(python::list_as_skipped, |wheel| wheel.map(drop));
    println!("not run here: `cargo xtask model` and `cargo xtask installs`, which download");
    for (other, name) in others.iter().zip(["the second half of the suite", "pytest"]) {
        ensure!(other.status.success(), "{name} failed");
    }
    units.and(own).and(examples).and(simulated).and(wheel)
}
