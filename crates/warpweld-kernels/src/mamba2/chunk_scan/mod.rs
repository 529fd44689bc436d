//! The chunk scan alone: `y = exp(dA) (C Os) + M x + D x`, from the results of the earlier stages.
//!
//! A CTA takes 128 rows of a chunk, for two *head tiles* of one group. A head tile is up to 64
//! channels of a head. The two share their A operands, `C` and `CB`, and each has a warpgroup that
//! loads it.
//!
//! Each warp accumulates two *parts*, which are warp tiles of 16 x 64. `TAIL_FRAGS` chooses them:
//!
//! - If it is 0, both parts are of the warpgroup's own head tile. They lie at opposite ends of the
//!   128 rows, so that all warps have the same share of the causal triangle.
//! - Otherwise both head tiles are in one head, and so have the same `M`. The parts are then the
//!   same 16 rows of both head tiles, and the second head tile has at most `TAIL_FRAGS` fragments
//!   of channels.
//!
//! For bf16 activations, `M` is rounded to bf16. For f16 it is rounded to TF32, because it can
//! leave the range of f16.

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
