//! What the host passes to the scan, and which warpgroups the target has.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::arch::has_sm90a;
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::mamba2::layer::Layer;
use crate::recurrent::states::Pool;

/// Whether the mixer is a warpgroup of its own.
#[cfg_attr(gpu, inline(always))]
pub(super) fn has_intra_chunk_warpgroup() -> bool {
    has_sm90a()
}

/// The parameters of [`scan`](super::scan).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScanParams {
    /// Those of `x`, `B` and `C`, if `bulk` is nonzero. They must come first, to be aligned.
    pub maps: [TensorMap; 3],
    /// The operands.
    pub layer: Layer,
    /// A state in `f32` for each segment: the sequence's starting state for its first, and for each
    /// other what the segment before it adds.
    pub partial_states: Pool,
    /// For each segment and unit, by how much the state decays over the segment before it.
    pub partial_decays: DevPtr<u32>,
    /// Units in a head.
    pub tiles_per_head: Divisor,
    /// Units in all heads.
    pub head_tiles: Divisor,
    /// The most segments in a sequence.
    pub max_segments: u32,
    /// Chunks that shared memory holds at once.
    pub stages: u32,
    /// Nonzero if whole chunks come by bulk copies.
    pub use_tma: u32,
    /// Zero for the first pass.
    pub has_outputs: u32,
}
