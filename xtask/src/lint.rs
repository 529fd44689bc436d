//! `cargo xtask lint`: every check that runs no test.

use std::process::Command;

use anyhow::Result;

use crate::cargo::Features;
use crate::checkout::workspace;
use crate::examples::model_folder;
use crate::process::run;
use crate::{ptx, tools};

const DENY_WARNINGS: [&str; 4] = ["--all-targets", "--", "-D", "warnings"];

pub fn all() -> Result<()> {
    let (all, none) = (Features::require(true)?, Features::NONE);
    run(none.cargo("fmt", &[])?.args(["--all", "--check"]))?;
    run(none.cargo("fmt", &[])?.current_dir(model_folder()).arg("--check"))?;
    licences()?;
    python()?;
    for features in [&all, &none] {
        run(features.on_workspace("clippy")?.args(DENY_WARNINGS))?;
    }
    run(none.cargo("clippy", &["xtask"])?.arg("--profile=quick").args(DENY_WARNINGS))?;
    ptx::lint()?;
    run(&mut all.on_workspace("check")?)?;
    // docs.rs has neither CUDA nor MPI, so the links must also resolve with no features.
    for mut doc in [none.cargo("doc", &["warpweld"])?, all.on_workspace("doc")?] {
        run(doc.arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))?;
    }
    Ok(())
}

/// Checks the licences of both workspaces' dependencies. It fetches no advisories.
fn licences() -> Result<()> {
    for folder in [workspace(), &model_folder()] {
        let mut deny = Command::new(tools::linter("cargo-deny")?);
        deny.current_dir(folder).args(["--locked", "check", "licenses", "--config"]);
        run(deny.arg(workspace().join("deny.toml")))?;
    }
    Ok(())
}

fn python() -> Result<()> {
    for words in ["ruff format --check", "ruff check", "mypy --strict --ignore-missing-imports"] {
        let (program, arguments) = words.split_once(' ').unwrap_or_default();
        let mut command = Command::new(tools::linter(program)?);
        run(command.current_dir(workspace()).args(arguments.split(' ')).arg("xtask"))?;
    }
    Ok(())
}
