//! Times the all-reduce with a process for each rank, beside PyTorch's symmetric memory.

mod case;
mod measure;
mod mps;
#[cfg(feature = "mpi")]
pub mod rank;

pub use measure::measure;
