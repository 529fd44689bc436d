//! What the host passes to the kernels that use a ring, and where a tile's part of a ring lies.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::delta::decode::params::{DecodeParams, TILE_CHANNELS};
use crate::delta::decode::tile::Tile;
use crate::recurrent::deferred::{Counters, HELD_TOKENS};
use crate::recurrent::ring::{LINE_BYTES, RingLayout};
use crate::recurrent::states::Pool;

/// The size of one token's entry.
pub(super) const ENTRY_BYTES: u32 = LINE_BYTES + 2 * TILE_CHANNELS;

/// The parameters of [`general`](super::general) and [`usual`](super::usual).
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DeferredParams {
    /// The operands, with one pool for the initial and the last states.
    pub step: DecodeParams,
    /// The rings of that pool, slot for slot.
    pub rings: Pool,
    /// The layout of each ring.
    pub layout: RingLayout,
    /// Nonzero if the call only writes the states that its sequences start from. The layer then needs only its
    /// sizes, its pool and its tables, which have no tokens and no checkpoints, and zero no padding.
    pub flushes: u32,
}

impl DeferredParams {
    /// The shared memory of a CTA. After the sums it has the entries, the query in `f32`, and the keys.
    pub fn shared_bytes(&self) -> u32 {
        let key_size = self.step.layer.key_size;
        self.step.shared_bytes() + HELD_TOKENS * (ENTRY_BYTES + 2 * key_size) + 4 * key_size
    }

    /// The addresses of a tile's counters.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn counters<const K_BY_V: bool>(&self, tile: &Tile<K_BY_V>, slot: u32) -> Counters {
        let (layer, head, channel) = (&self.step.layer, tile.lane.head, tile.channels.start);
        let elements = head * layer.value_size * layer.key_size
            + if K_BY_V { channel } else { channel * layer.key_size };
        let before = u64::from(elements) * u64::from(layer.states.element.bytes());
        let slots = [layer.states.last.slot(slot), self.rings.unchecked_slot(slot)];
        let counters = self.layout.counters(slots, (tile.position, before), layer.activations);
        // Neither a ring of Mamba-2's nor one of the other layout has this format.
        Counters { format: !(2 * counters.format + u32::from(K_BY_V)), ..counters }
    }

    /// The addresses of a tile's first entry and of its first key, in a slot that the pool has.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn inputs<const K_BY_V: bool>(
        &self,
        tile: &Tile<K_BY_V>,
        slot: u32,
        half: u32,
    ) -> [DevPtr<u8>; 2] {
        let group = self.step.layer.heads_per_key.split(tile.lane.head).0;
        self.layout.inputs(
            self.rings.unchecked_slot(slot),
            [tile.position, self.step.tiles],
            [group, half],
        )
    }

    /// Starts to bring a tile's share of a slot and its header to the L2 cache, if the pool has the slot.
    ///
    /// # Safety
    /// The operands are valid.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn prefetch<const K_BY_V: bool>(&self, tile: &Tile<K_BY_V>, slot: u32) {
        let Counters { first_word, header, .. } = self.counters(tile, slot);
        if !first_word.is_null() {
            // SAFETY: the pool has the slot, and a header is a whole line.
            unsafe {
                header.cast::<u8>().prefetch_bytes(LINE_BYTES);
                tile.prefetch(slot);
            }
        }
    }
}
