//! Matrices of 64 x 64 for the tensor cores.
//!
//! A [`SmemTile`] lies in shared memory, and a [`GlobalTile`] of a tensor fills or drains it. A warp holds a
//! *strip* of 16 rows in registers, as [`FragA`] to multiply or as [`Accumulator`].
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

pub use fragment::{Accumulator, FragA, Pair, PerColumn};
pub use global::{COPY_ITERS, GlobalTile};
pub use mma::{AsyncAccumulator, OperandA, Tf32Fragment, wait_for_mma};
pub use scale::{Scale, has_narrow_range};
pub use shape::{ALIGNMENT, FRAG_SIZE, FRAGS, TILE, TILE_BYTES, WARP_ROWS, WARP_TILES};
pub use smem::SmemTile;
pub use uniform::{uniform, warp_index};
