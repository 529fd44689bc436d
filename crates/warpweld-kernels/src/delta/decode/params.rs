//! What the host passes to the kernels that run token by token.

use bytemuck::{Pod, Zeroable, bytes_of};
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::delta::layer::Layer;
use crate::element::PACK;
use crate::recurrent::floats::FloatType;
use crate::recurrent::lane::ROWS;
use crate::recurrent::states::StateType;

/// The number of value channels in a tile.
pub const TILE_CHANNELS: u32 = GROUPS * ROWS as u32;
/// K and V in Qwen3-Next and Qwen3.5, which the fastest kernels are compiled for.
const USUAL_SIZE: u32 = 128;
/// The number of lane groups in a CTA.
pub(super) const GROUPS: u32 = 4;
/// The shared memory in which one thread passes one token's sums to the other warps.
pub(super) const SUM_BYTES: u32 = 32;

/// The parameters of [`general`](super::general) and its variants.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DecodeParams {
    /// The operands of the recurrence.
    pub layer: Layer,
    /// The number of CTAs for each sequence besides its first, or 1 if there are none.
    pub later_ctas: Divisor,
    /// The number of tiles in one head's state.
    pub tiles_per_head: Divisor,
    /// The number of tiles in a state.
    pub tiles: u32,
    /// The log2 of the lanes that share a channel.
    pub log2_group_lanes: u32,
    /// Nonzero if the quads of `q` and `k` are aligned to their own size.
    pub aligned: u32,
    /// The number of CTAs that prefetch their tile before the previous kernel has finished.
    pub prefetching_ctas: u32,
    /// A CTA of a usual or a deferred step prefetches the tile of the CTA that comes this much later in the grid.
    pub lookahead: u32,
    /// Nonzero if a state of 8 bits is rounded after every token, and not only when it is stored.
    pub rounds_every_token: u32,
}

impl DecodeParams {
    /// Whether each sequence has one token and no checkpoint, and updates one slot without speculating. K
    /// and V are 128, and the inputs are aligned bf16.
    pub fn is_usual(&self) -> bool {
        let tables = &self.layer.sequences;
        tables.offsets.is_null()
            && tables.accepted.is_null()
            && (tables.length, tables.checkpoints) == (1, 0)
            && bytes_of(&tables.read_slots) == bytes_of(&tables.write_slots)
            && [self.layer.key_size, self.layer.value_size] == [USUAL_SIZE; 2]
            && self.layer.activations == FloatType::BF16
            && self.aligned != 0
    }

    /// A call that [is usual](Self::is_usual) and has states of this type, with constants for what that implies.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn as_usual(&self, states: StateType) -> Self {
        let log2_group_lanes = (USUAL_SIZE / PACK as u32).ilog2();
        let mut params = Self { aligned: 1, log2_group_lanes, ..*self };
        let layer = &mut params.layer;
        (layer.key_size, layer.value_size) = (USUAL_SIZE, USUAL_SIZE);
        (layer.activations, layer.states.element) = (FloatType::BF16, states);
        let tables = &mut layer.sequences;
        (tables.offsets, tables.accepted, tables.length, tables.checkpoints) =
            (DevPtr::NULL, DevPtr::NULL, 1, 0);
        tables.write_slots = tables.read_slots;
        params
    }

    /// The number of threads in a CTA.
    #[cfg_attr(gpu, inline(always))]
    pub fn threads(&self) -> u32 {
        GROUPS << self.log2_group_lanes
    }

    /// The shared memory of a CTA. It has the sums of two tokens, so that each needs only one barrier.
    #[cfg_attr(gpu, inline(always))]
    pub fn shared_bytes(&self) -> u32 {
        if self.layer.k_by_v != 0 { 2 * self.threads() * SUM_BYTES } else { 0 }
    }
}
