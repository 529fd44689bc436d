//! Matrices of 64 x 64 for the tensor cores.
//!
//! A [`Tile`] lies in shared memory, and a [`Window`] of a tensor fills or drains it. A warp holds a
//! *strip* of 16 rows in registers, as [`Halves`] to multiply or as [`Sums`].
//!
//! # Safety
//! A whole warp makes each call on a tile. The tile lies in the block's shared memory, its copies
//! have been waited for, and a barrier separates each write from other warps' accesses.

mod fragment;
mod global;
mod mma;
mod non_finite;
mod scale;
mod shape;
mod smem;
mod uniform;

pub use fragment::{Halves, Pair, PerColumn, Sums};
pub use global::{TURNS, Window};
pub use mma::{Pending, Square, Tf32Square, finish_products};
pub use scale::{Scale, has_narrow_range};
pub use shape::{ALIGNMENT, FRAG_SIZE, FRAGS, STRIP, STRIPS, TILE, TILE_BYTES};
pub use smem::Tile;
pub use uniform::{uniform, warp_index};
