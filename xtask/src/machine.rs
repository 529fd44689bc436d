//! What this machine has, and how to get what it lacks.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// The conda prefix in which tools are looked for besides `PATH`.
pub fn tools() -> PathBuf {
    let default = || env::home_dir().unwrap_or_default().join(".cache/warpweld/tools");
    env::var_os("WARPWELD_TOOLS").map_or_else(default, PathBuf::from)
}

pub fn install_command(packages: &str) -> String {
    let verb = if tools().join("conda-meta").is_dir() { "install" } else { "create" };
    format!("micromamba {verb} -y -p {} -c conda-forge {packages}", tools().display())
}

/// Finds a CUDA program, or says how to install the conda-forge packages that hold it.
pub fn find_tool(name: &str, packages: &str) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = [tools().join("bin")].into_iter().chain(env::split_paths(&path));
    let found = folders.map(|folder| folder.join(name)).find(|program| program.is_file());
    let install = install_command(&format!("{packages} cuda-version=13.0"));
    found.with_context(|| format!("`{name}` is not installed; run `{install}`"))
}
