//! The delta rule's prefill on tensor cores, in chunks of 64 tokens.
//!
//! Let `S` be the state that enters a chunk, with a row for each value channel. Whatever `S` is, the
//! chunk's tokens act on it through their *residuals* `R`, which are what `S` alone fails to predict:
//!
//! ```text
//! R  = Vᵀ - (S Kᵀ) c
//! Oᵀ = (S Qᵀ) d + R N
//! S  = S decay + ((R Z) w) K
//! ```
//!
//! `c`, `d` and `w` have a number for each token. The first two are the decay since the chunk's start, times the
//! factor of that token's `k` or `q`, and `w` is the decay until the chunk's end. So `K` and `Q` reach the tensor
//! cores as they are, with no rounding.
//!
//! `Z` is the inverse of the chunk's triangular system, and `N` that inverse times the chunk's attention. Neither
//! depends on the state, so the [WY pass](wy) computes these *factors* for all chunks at once.
//!
//! `Z` is not multiplied by `K` ahead of time, because rounding that product would leave errors outside the span of
//! the keys, where no later token erases them. The WY pass also chooses each chunk's *method*:
//!
//! - With nearly parallel keys, the terms of the state's update are large and cancel. So both `Z` and `(R Z) w` are
//!   [split](crate::tile::Split) into two 16-bit terms.
//! - Otherwise one term is enough. Only the kernels for bf16 and `wgmma` make use of that.
//! - If the state outgrows the values, as it does with `beta` near 2 and no decay, even `R` and `N` need more than 16
//!   bits. Such a chunk runs token by token in `f32`. So does one that may diverge, or whose keys or gates are not finite,
//!   because a NaN in `Z` would reach earlier tokens through the zeros of a triangular matrix.
//!
//! The *scan* then takes the state through a sequence, in registers. Its CTA has a *producer*, which
//! loads chunks and stores outputs, and one or two *consumers* with 64 value channels each. They meet at a
//! CTA barrier once for each chunk. The scan rounds `S` and `R` to the activations' type. In f16 each
//! row of an operand is first [scaled](crate::tile::Scale) by a power of two.
//!
//! A long sequence of few heads is split into *segments*. A first pass of the scan, which has no outputs,
//! finds what each segment adds to the state. It also finds the matrix by which the segment multiplies
//! the state, from further rows that start as the identity and have no values. [`combine`] turns those
//! into each segment's starting state.

mod combine;
mod consumer;
mod factors;
mod kernel;
mod params;
mod producer;
mod sequential;
mod smem;
mod update;
pub mod wy;

pub use combine::{COMBINED_ROWS, MIN_SEGMENTS, THREADS_PER_COLUMN, combine};
pub use factors::{Factors, MATRICES, RECORD_BYTES};
pub use kernel::{has_scan, max_consumers, scan};
pub use params::{ScanParams, partial_rows};
pub use smem::SmemLayout;
