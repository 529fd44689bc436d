//! Runs cargo, and what it built, with the features that a machine allows.

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::checkout::{target, workspace};
use crate::machine::{self, Driver};
use crate::process::folders_in;
use crate::ptx::PtxChoice;
use crate::{python, tools};

/// The packages that have the features `cuda` and `mpi`.
const WITH_FEATURES: [&str; 4] = ["warpweld", "warpweld-cli", "warpweld-suite", "warpweld-bench"];
/// The packages that cannot be built without a driver.
const NEED_CUDA: [&str; 2] = ["warpweld-bench", "warpweld-cudarc"];

/// The optional features to build with: `cuda` if there is a driver to link against, and `mpi`.
pub struct Features {
    pub driver: Option<Driver>,
    pub mpi: bool,
}

impl Features {
    pub const NONE: Self = Self { driver: None, mpi: false };

    pub fn detect() -> Self {
        Self { driver: Driver::find(), mpi: machine::has_mpi() }
    }

    /// Returns `cuda`, and `mpi` if that is wanted. If the machine lacks one, the error says how to get it.
    pub fn require(mpi: bool) -> Result<Self> {
        let found = Self::detect();
        ensure!(found.driver.is_some(), "there is no libcuda to link against; {}", tools::INSTALL);
        ensure!(
            found.mpi || !mpi,
            "MPI or libclang is missing; on Debian, run \
             `apt install openmpi-bin libopenmpi-dev libclang-dev`"
        );
        Ok(Self { mpi, ..found })
    }

    /// Fails if the programs would find a GPU, but have no PTX for it.
    pub fn ready_to_run(self) -> Result<Self> {
        if self.driver.as_ref().is_some_and(|driver| !driver.is_stub) {
            PtxChoice::detect().require()?;
        }
        Ok(self)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        let features = [("cuda", self.driver.is_some()), ("mpi", self.mpi)];
        features.into_iter().filter_map(|(name, is_on)| is_on.then_some(name))
    }

    /// Returns a cargo command for these packages.
    pub fn cargo(&self, subcommand: &str, packages: &[&str]) -> Result<Command> {
        let mut cargo = self.with_features(subcommand, packages)?;
        cargo.args(packages.iter().flat_map(|package| ["--package", package]));
        Ok(cargo)
    }

    /// Returns a cargo command for every package that can be built, except xtask, which is running.
    pub fn on_workspace(&self, subcommand: &str) -> Result<Command> {
        let left_out = if self.driver.is_some() { &[][..] } else { &NEED_CUDA };
        let buildable =
            Vec::from_iter(WITH_FEATURES.into_iter().filter(|it| !left_out.contains(it)));
        let mut cargo = self.with_features(subcommand, &buildable)?;
        cargo.args(["--workspace", "--exclude", "xtask", "--features", python::SHARED_BUILD]);
        cargo.args(left_out.iter().flat_map(|package| ["--exclude", package]));
        Ok(cargo)
    }

    fn with_features(&self, subcommand: &str, packages: &[&str]) -> Result<Command> {
        let mut cargo = self.command(program())?;
        cargo.arg(subcommand).env("CARGO_TARGET_DIR", target());
        for package in packages.iter().filter(|package| WITH_FEATURES.contains(package)) {
            cargo.args(self.names().map(|feature| format!("--features={package}/{feature}")));
        }
        Ok(cargo)
    }

    /// Returns a command that can link against the driver and load it, and that embeds fresh PTX or
    /// none. `cust` wants the layout of a CUDA toolkit, which symbolic links to the driver imitate.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = Command::new(program);
        command.current_dir(workspace());
        let Some(driver) = &self.driver else { return Ok(command) };
        let (toolkit, libraries) = (target().join("cuda"), target().join("cuda/lib64"));
        fs::create_dir_all(&libraries)?;
        for link in ["libcuda.so", "libcuda.so.1"].map(|name| libraries.join(name)) {
            if fs::read_link(&link).ok().as_ref() != Some(&driver.library) {
                let _ = fs::remove_file(&link);
                std::os::unix::fs::symlink(&driver.library, link)?;
            }
        }
        PtxChoice::detect().apply(&mut command);
        if driver.is_stub {
            let folders = [libraries].into_iter().chain(folders_in("LD_LIBRARY_PATH"));
            command.env("LD_LIBRARY_PATH", env::join_paths(folders)?);
        }
        command.env("CUDA_LIBRARY_PATH", toolkit);
        Ok(command)
    }
}

pub fn program() -> OsString {
    env::var_os("CARGO").unwrap_or("cargo".into())
}
