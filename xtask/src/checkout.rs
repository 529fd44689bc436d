//! The folders and the commit of this checkout.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::stdout_of;

/// The root of the repository.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// Cargo's target folder.
pub fn target() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The folder of the shared test vectors, which need not exist.
pub fn shared() -> PathBuf {
    workspace().join(env::var_os("WARPWELD_SHARED").unwrap_or("../shared".into()))
}

/// The commit that the working tree is at, with a mark if the tree has changes.
pub fn commit() -> String {
    let mut git = Command::new("git");
    git.current_dir(workspace()).args(["describe", "--always", "--dirty", "--exclude=*"]);
    stdout_of(&mut git).unwrap_or("unknown".into())
}
