//! Mamba-2: the scan, the decode step, and the convolution and the norm on either side of them.

pub(crate) mod args;
mod conv;
mod errors;
mod gated_norm;
mod heuristics;
mod kernels;
mod scan;
mod sequences;
mod stage;
mod states;
mod tensors;

pub use conv::Conv1d;
pub(crate) use errors::TableErrors;
pub use gated_norm::GatedNorm;
pub use scan::Scan;
pub use sequences::Sequences;
pub use stage::{ChunkInputs, ChunkScan};
pub use states::{NByP, PByN};
