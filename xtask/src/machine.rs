//! Finds the CUDA driver and MPI on this machine.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use crate::process::{folders_in, stdout_of};
use crate::tools;

/// The libraries that the dynamic linker knows.
fn system_libraries() -> Vec<PathBuf> {
    let table =
        ["ldconfig", "/sbin/ldconfig"].iter().find_map(|it| stdout_of(Command::new(it).arg("-p")));
    let path = |line: &str| Some(line.split_once("=> ")?.1.into());
    table.unwrap_or_default().lines().filter_map(path).collect()
}

/// A `libcuda` to link against.
pub struct Driver {
    pub library: PathBuf,
    /// A stub links and loads, but finds no GPU.
    pub is_stub: bool,
}

impl Driver {
    pub fn find() -> Option<Self> {
        const NAME: &str = "libcuda.so.1";
        let named = folders_in("LD_LIBRARY_PATH").into_iter().map(|folder| folder.join(NAME));
        let installed = system_libraries().into_iter().filter(|library| library.ends_with(NAME));
        let stubs = [tools::prefix().join("lib"), "/usr/local/cuda/lib64".into()];
        let stubs = stubs.map(|folder| folder.join("stubs/libcuda.so"));
        let library = named.chain(installed).chain(stubs).find_map(|it| it.canonicalize().ok())?;
        Some(Self { is_stub: library.iter().any(|part| part == "stubs"), library })
    }

    /// Finds a driver that is not a stub.
    pub fn real() -> Option<Self> {
        Self::find().filter(|driver| !driver.is_stub)
    }
}

/// Whether the `mpi` crate can be built, which takes MPI's headers and libclang, and then run.
pub fn has_mpi() -> bool {
    let is_libclang = |library: &PathBuf| {
        let name = library.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libclang") && !name.starts_with("libclang-cpp")
    };
    let libclang =
        env::var_os("LIBCLANG_PATH").is_some() || system_libraries().iter().any(is_libclang);
    let compiles =
        stdout_of(Command::new("mpicc").args(["-E", "-include", "mpi.h", "-xc", "/dev/null"]));
    libclang && compiles.is_some() && stdout_of(Command::new("mpirun").arg("--version")).is_some()
}
