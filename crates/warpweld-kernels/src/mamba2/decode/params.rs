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
    /// The number of CTAs for each sequence.
    pub ctas_per_sequence: Divisor,
    /// The number of lane groups for each head.
    pub lane_groups_per_head: Divisor,
    /// The log2 of the lanes in a group. A group has enough lanes for the columns of a
    /// row, and one for each row.
    pub log2_group_lanes: u32,
    /// Nonzero if the quads of `x`, `B` and `C` are aligned to their own size.
    pub aligned: u32,
}
