//! Reasons to skip a test, each with its remedy.

use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Missing {
    #[error("no GPU ({0}); run on a host with one, where `cargo xtask bundle` needs no Rust")]
    Gpu(String),
    #[error("no multicast; it needs a GPU for each of two or more ranks, joined by an NVSwitch")]
    Multicast,
    #[error(
        "no MPI; install `mpirun`, MPI's headers and libclang \
         (Debian: apt install openmpi-bin libopenmpi-dev libclang-dev)"
    )]
    Mpi,
    #[error(
        "built without the `cuda` feature; install NVIDIA's driver, or run `cargo xtask tools` \
         for its stub"
    )]
    CudaBuild,
    #[error("no cuda.h; run `cargo xtask tools`, and then `cargo xtask test`")]
    CudaHeader,
    #[error("no folder {} of test vectors; WARPWELD_SHARED names another", .0.display())]
    SharedFolder(PathBuf),
    #[error("no {} among the test vectors; WARPWELD_SHARED names another folder", .0.display())]
    SharedFile(PathBuf),
}

impl Missing {
    /// Whether CI may skip a test for this reason: CI has no GPU, and a fresh clone has no vectors.
    pub fn is_allowed_in_ci(&self) -> bool {
        matches!(self, Self::Gpu(_) | Self::Multicast | Self::SharedFolder(_))
    }
}

/// Finds `path` in the folder of test vectors that other projects made, which is not in the repository.
pub fn shared(path: &str) -> Result<PathBuf, Missing> {
    let folder = PathBuf::from(std::env::var_os("WARPWELD_SHARED").unwrap_or("../shared".into()));
    match folder.join(path) {
        path if path.exists() => Ok(path),
        path if folder.is_dir() => Err(Missing::SharedFile(path)),
        _ => Err(Missing::SharedFolder(folder)),
    }
}
