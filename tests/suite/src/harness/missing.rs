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
    #[error("no test vectors in {}; point WARPWELD_SHARED at their folder", .0.display())]
    Shared(PathBuf),
}

/// A path in the folder of vectors that other projects made.
pub fn shared(path: &str) -> Result<PathBuf, Missing> {
    let folder = std::env::var_os("WARPWELD_SHARED").unwrap_or("../shared".into());
    let path = PathBuf::from(folder).join(path);
    if path.exists() { Ok(path) } else { Err(Missing::Shared(path)) }
}
