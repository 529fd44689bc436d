//! Drives cargo for the `nvptx64-nvidia-cuda` target.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use warpweld_simt::entry::Entry;

use crate::{Error, Target, run, split};

/// Builds one package of a workspace for the GPU.
#[derive(Clone, Debug)]
pub struct Builder {
    workspace: PathBuf,
    package: String,
    rust_source: Option<PathBuf>,
}

impl Builder {
    /// Makes a builder for `package`, whose library must be `no_std`, of the workspace in the folder
    /// `workspace`. It builds into `target/ptx` there.
    pub fn new(workspace: impl Into<PathBuf>, package: impl Into<String>) -> Self {
        let rust_source = env::var_os("RUST_SRC_PATH").map(PathBuf::from);
        // Cargo runs in that folder, and is given paths below it.
        let workspace = workspace.into();
        let workspace = std::path::absolute(&workspace).unwrap_or(workspace);
        Self { workspace, package: package.into(), rust_source }
    }

    /// Names the `library` folder of a `rust-src` to use if the toolchain has none of its own. The
    /// default is `$RUST_SRC_PATH`.
    pub fn fallback_rust_source(mut self, library: impl Into<PathBuf>) -> Self {
        self.rust_source = Some(library.into());
        self
    }

    /// Compiles the package, and returns one module for each of `entries`, which are the package's `ENTRIES`.
    pub fn build(&self, target: Target, entries: &[&Entry]) -> Result<Vec<String>, Error> {
        let bound = |entry: &Entry| match target {
            Target::SM_90A => entry.max_threads_on_sm90a,
            _ => entry.max_threads,
        };
        let kernels: Vec<_> = entries.iter().map(|entry| (entry.name, bound(entry))).collect();
        let output = self.target_dir().join(format!("{}.{}.ptx", self.package, target.name));
        let mut emit = OsString::from("--emit=asm=");
        emit.push(&output);
        let mut cargo = self.cargo("rustc", target)?;
        cargo.args(["--crate-type", "staticlib", "--"]).arg(emit);
        // LLVM's default threshold leaves large register arrays on the stack. Unrolling loops whose length is
        // not known only makes modules slower to load.
        cargo.args(["-Cllvm-args=-unroll-threshold=20000", "-Cllvm-args=-unroll-runtime=false"]);
        run(&mut cargo)?;
        split::into_modules(&std::fs::read_to_string(output)?, &kernels)
    }

    /// Runs clippy on the code as the GPU sees it, with warnings as errors.
    pub fn lint(&self, target: Target) -> Result<(), Error> {
        run(self.cargo("clippy", target)?.args(["--", "-D", "warnings"])).map(drop)
    }

    fn target_dir(&self) -> PathBuf {
        self.workspace.join("target").join("ptx")
    }

    fn cargo(&self, subcommand: &str, target: Target) -> Result<Command, Error> {
        let flags = [
            &format!("-Ctarget-cpu={}", target.name),
            &format!("-Ctarget-feature=+ptx{}", target.ptx_version),
            "--cfg=gpu",
            "-Zunstable-options",
            "-Cpanic=immediate-abort",
            // This pass would copy barriers into the branches that lead to them.
            "-Zmir-enable-passes=-JumpThreading",
        ];
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo
            .current_dir(&self.workspace)
            .args([subcommand, "--quiet", "--release", "--lib", "--package", &self.package])
            .args(["--target", "nvptx64-nvidia-cuda", "-Zbuild-std=core", "--target-dir"])
            // Each subcommand and target has its own folder, so that none waits for another's lock.
            .arg(self.target_dir().join(subcommand).join(target.name))
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("CARGO_PROFILE_RELEASE_LTO", "fat")
            .env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1");
        if !self.toolchain_has_source()? {
            let library = self.rust_source.as_ref().filter(|library| library.is_dir());
            cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", library.ok_or(Error::NoRustSource)?);
        }
        Ok(cargo)
    }

    fn toolchain_has_source(&self) -> Result<bool, Error> {
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        let sysroot = run(rustc.current_dir(&self.workspace).arg("--print=sysroot"))?;
        let sysroot = Path::new(sysroot.lines().next().unwrap_or_default());
        Ok(sysroot.join("lib/rustlib/src/rust/library").is_dir())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_workspace_is_not_joined_to_itself() {
        let expected = env::current_dir().unwrap().join("kernels/target/ptx");
        assert_eq!(Builder::new("kernels", "kernels").target_dir(), expected);
    }
}
