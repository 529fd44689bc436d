//! Runs other programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs a command to its end. Its output goes to this program's own.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("cannot start `{program}`"))?;
    let first = command.get_args().next().unwrap_or_default().display();
    ensure!(status.success(), "`{program} {first}` failed ({status})");
    Ok(())
}

/// Returns what a program prints, if the program exists and succeeds.
pub fn stdout_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Returns the folders in a variable such as `PATH`.
pub fn folders_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}
