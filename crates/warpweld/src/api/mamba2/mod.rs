//! The typed builders of Mamba-2's operations. Each only fills a struct of `ops/mamba2/args.rs`.

mod chunk_scan;
mod conv;
mod gated_norm;
mod layouts;
mod scan;
mod sequences;

pub use chunk_scan::{ChunkInputs, ChunkScan};
pub use conv::Conv1d;
pub use gated_norm::GatedNorm;
pub use layouts::{NByP, PByN};
pub use scan::{SCAN_CHUNK_TOKENS, Scan};
pub use sequences::Sequences;
