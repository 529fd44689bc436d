//! What the host passes to the scan, and which warpgroups the target has.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::arch::has_sm90a;
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::global::DevPtr;

use crate::mamba2::layer::Layer;
use crate::recurrent::tiling::{Scan, ScanOperands, Tiling};

/// Whether the intra-chunk consumer is a warpgroup of its own. Otherwise the producer does its
/// work.
#[cfg_attr(gpu, inline(always))]
pub(super) fn has_intra_chunk_warpgroup() -> bool {
    has_sm90a()
}

/// The parameters of [`scan`](super::scan).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScanParams {
    /// The TMA tensor maps of `x`, `B` and `C`, if `use_tma` is nonzero. They come first, so that
    /// they are aligned.
    pub maps: [TensorMap; 3],
    /// The operands of the recurrence.
    pub layer: Layer,
    /// What the pass covers.
    pub tiling: Tiling,
    /// For each segment and head tile, the `f32` factor by which the state decays over the segment
    /// before.
    pub partial_decays: DevPtr<u32>,
}

impl Scan for ScanParams {
    const HAS_FIXED_CHUNKS: bool = false;

    #[cfg_attr(gpu, inline(always))]
    fn operands(&self) -> ScanOperands<'_> {
        let layer @ &Layer { channels, heads_per_group, .. } = &self.layer;
        let (sequences, states, outputs) = (&layer.sequences, &layer.states, &layer.y);
        ScanOperands { tiling: &self.tiling, sequences, states, outputs, channels, heads_per_group }
    }
}
