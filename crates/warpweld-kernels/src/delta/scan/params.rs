//! What the host passes to the scan.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::bulk::TensorMap;

use super::factors::Factors;
use crate::delta::layer::Layer;
use crate::recurrent::state_rows::StateShape;
use crate::recurrent::tiling::{Scan, ScanOperands, Tiling};
use crate::tile::TILE;

/// The parameters of [`scan`](super::scan) and [`combine`](super::combine).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScanParams {
    /// The TMA tensor maps of `q`, `k`, `v` and the factors' matrices, if the tiling uses TMA. They come
    /// first, so that they are aligned.
    pub maps: [TensorMap; 4],
    /// The operands of the recurrence.
    pub layer: Layer,
    /// What the WY pass has computed.
    pub factors: Factors,
    /// What the pass covers. In the first pass, a head's tiles cover its [`partial_rows`].
    pub tiling: Tiling,
    /// The number of consumers in a CTA.
    pub consumers: u32,
    /// An unused word that fills the struct's padding.
    pub padding: u32,
}

/// The number of rows in one head of a partial state. Whole tiles of value channels come first, and then
/// the matrix by which the segment multiplies the state.
#[cfg_attr(gpu, inline(always))]
pub fn partial_rows(key_size: u32, value_size: u32) -> u32 {
    value_size.next_multiple_of(TILE) + key_size
}

impl ScanParams {
    /// How a head's state lies in a pool, or among the partial states.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn state_shape(&self, is_partial: bool) -> StateShape {
        let Layer { key_size, value_size, k_by_v, .. } = self.layer;
        StateShape {
            rows: if is_partial { partial_rows(key_size, value_size) } else { value_size },
            columns: key_size,
            is_transposed: !is_partial & (k_by_v != 0),
        }
    }
}

impl Scan for ScanParams {
    const HAS_FIXED_CHUNKS: bool = true;

    #[cfg_attr(gpu, inline(always))]
    fn operands(&self) -> ScanOperands<'_> {
        let Layer { sequences, states, o, value_size, heads_per_key, .. } = &self.layer;
        ScanOperands {
            tiling: &self.tiling,
            sequences,
            states,
            outputs: o,
            channels: *value_size,
            heads_per_group: *heads_per_key,
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn tile_channels(&self) -> u32 {
        TILE * self.consumers
    }
}
