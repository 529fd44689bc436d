//! The chunk scan alone: `y = exp(dA) (C Os) + M x + D x`, from the earlier stages' results.
//!
//! A block takes 128 rows of a chunk, for two *units* of one group, each up to 64 channels of a head.
//! The units share the left operands, `C` and `CB`. A warp makes two *pieces* of 16 x 64:
//!
//! - of one unit, a strip from each end of the rows, so that all have the same share of the triangle;
//! - or, if the units are *twins* of one head, one strip of both, which have the same `M`.
//!
//! `M` is rounded to bf16 for bf16 activations, and to TF32 for f16 ones, whose own range it can leave.

mod decay;
mod epilogue;
mod kernel;
mod loads;
mod mainloop;
mod params;
mod slow_path;
mod work_tile;

pub use kernel::chunk_scan;
pub use params::{ChunkScanParams, MAX_CHUNK, ROWS, SHARED_BYTES, THREADS};
