//! Times the all-reduce with a process for each rank, beside PyTorch's symmetric memory and NCCL.

mod call;
mod case;
mod measure;
mod mps;
#[cfg(feature = "mpi")]
#[path = "../../../../crates/warpweld-cli/src/commands/doctor/nccl.rs"]
mod nccl;
mod nccl_rows;
mod ranges;
#[cfg(feature = "mpi")]
pub mod rank;

pub use measure::{mark_ranges, measure};
