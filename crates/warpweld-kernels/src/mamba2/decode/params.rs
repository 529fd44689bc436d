//! What the host passes to the kernels that run token by token.

use bytemuck::{Pod, Zeroable};

use crate::batch::Divisor;
use crate::mamba2::layer::Layer;

/// The number of threads in a CTA.
pub const THREADS: u32 = 128;
/// The number of state rows that a lane group takes. With fewer, a 16-bit state would have too few
/// bytes in flight.
pub const ROWS: usize = 8;

/// The parameters of [`decode`](super::decode) and its variants.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DecodeParams {
    /// The operands of the recurrence.
    pub layer: Layer,
    /// The number of CTAs for each sequence besides its first, or 1 if there are none.
    pub later_ctas: Divisor,
    /// The number of lane groups for each head.
    pub lane_groups_per_head: Divisor,
    /// The log2 of the lanes in a group. A group has enough lanes for the columns of a
    /// row, and one for each row.
    pub log2_group_lanes: u32,
    /// Nonzero if the quads of `x`, `B` and `C` are aligned to their own size.
    pub aligned: u32,
    /// The number of *tiles* in a state. A tile is what a CTA's lanes hold at one time.
    pub tiles: u32,
    /// The number of tiles that a CTA takes in turn. It is 1 except in the step for 8 bits.
    pub tiles_per_cta: u32,
}
