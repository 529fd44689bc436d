//! Where states are read and written.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use warpweld_simt::global::DevPtr;

use crate::choices;
use crate::element::Half;

choices! {
    /// How states are stored.
    StateType {
        /// As they are carried.
        F32 = 0,
        /// Rounded.
        BF16 = 1,
        /// Rounded.
        F16 = 2,
    }
}

impl StateType {
    /// Of an element.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn bytes(self) -> u32 {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Widens a pair of either 16-bit type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn widen_pair(self, pair: u32) -> [f32; 2] {
        if self == Self::BF16 { bf16::widen_pair(pair) } else { f16::widen_pair(pair) }
    }

    /// Rounds a pair to either 16-bit type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn round_pair(self, pair: [f32; 2]) -> u32 {
        if self == Self::BF16 { bf16::round_pair(pair) } else { f16::round_pair(pair) }
    }
}

/// Slots at a fixed distance. An argument that was not given has none.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pool {
    /// The first slot.
    pub base: DevPtr<u8>,
    /// Bytes from one slot to the next.
    pub slot_bytes: u64,
    /// How many there are, below 2^31.
    pub slots: u64,
}

impl Pool {
    /// The address of a slot, or null if there is no such slot.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn slot(&self, slot: u32) -> DevPtr<u8> {
        let slot = u64::from(slot);
        if slot < self.slots { self.base.offset(slot * self.slot_bytes) } else { DevPtr::NULL }
    }
}

/// Pools of dense states of H x P x N, aligned to 16 bytes. They may be one and the same.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct States {
    /// What sequences start from.
    pub initial: Pool,
    /// Where they end.
    pub last: Pool,
    /// Where checkpoints go.
    pub saved: Pool,
    /// The type of all three.
    pub element: StateType,
    /// Unused.
    pub padding: u32,
}
