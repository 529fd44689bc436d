//! The whole scan, with the state in registers.
//!
//! A block takes one *unit*, which is up to 64 channels of a head, through a run of tokens in chunks
//! of 64. With `a` the running sum of `A d` in the chunk, and `S` the state that enters it:
//!
//! ```text
//! M[i, j] = (C Bᵀ)[i, j] exp(a[i] - a[j]) d[j]    for j <= i, else 0
//! yᵀ      = (S Cᵀ) exp(a) + D xᵀ + xᵀ Mᵀ
//! S       = S exp(a[63]) + (xᵀ exp(a[63] - a) d) B
//! ```
//!
//! Three parts work side by side, each on its own chunk, and meet once a chunk. The *loader* moves tiles
//! and makes `a` and `d`. The *mixer* makes `M`, which does not depend on the state. The *carrier* does
//! the rest. Each is a warpgroup on `sm_90a`, where the first two can give registers to the carrier;
//! elsewhere the loader mixes too.
//!
//! `y` is made transposed so that `S` is always a left operand, which never has to leave registers.
//!
//! Three operands are rounded to the activations' type: `S`, the weighted `xᵀ`, and `M`. In f16 each
//! of their rows is first [scaled](crate::tile::Scale) by a power of two, anew in every chunk.
//!
//! A long sequence of few heads is split into segments. A first pass, without outputs, finds what each
//! segment adds to the state; the second starts each segment from the sum of those before it.

mod decays;
mod intra_chunk;
mod kernel;
mod params;
mod producer;
mod scales;
mod scheduler;
mod smem;
mod state_consumer;
mod state_rows;

pub use kernel::scan;
pub use params::ScanParams;
pub use scheduler::{MIN_SEGMENT_TOKENS, segment_count};
pub use smem::SmemLayout;
