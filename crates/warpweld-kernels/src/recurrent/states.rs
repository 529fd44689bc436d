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
    pub(crate) fn bytes(self) -> u32 {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Widens a pair of either 16-bit type.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn widen_pair(self, pair: u32) -> [f32; 2] {
        if self == Self::BF16 { bf16::widen_pair(pair) } else { f16::widen_pair(pair) }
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
    /// How many there are that hold anything, below 2^31.
    pub slots: u32,
    /// The first slot that it is an error to name. If the argument was not given, that is 2^31.
    pub limit: u32,
}

impl Pool {
    /// An argument that was not given.
    pub const ABSENT: Self = Self { base: DevPtr::NULL, slot_bytes: 0, slots: 0, limit: 1 << 31 };

    /// Whether a slot is neither in the pool nor negative.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn is_out_of_range(&self, slot: u32) -> bool {
        (slot as i32 >= 0) & (slot >= self.limit)
    }

    /// The address of a slot, or null if there is no such slot.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn slot(&self, slot: u32) -> DevPtr<u8> {
        let address = self.base.offset(u64::from(slot) * self.slot_bytes);
        if slot < self.slots { address } else { DevPtr::NULL }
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
    pub checkpoint: Pool,
    /// The type of all three.
    pub element: StateType,
    /// Unused.
    pub padding: u32,
}

impl States {
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn pools(&self) -> Pools {
        Pools { initial: self.initial, last: self.last, checkpoint: self.checkpoint }
    }
}

/// The three pools of any call, whatever their slots hold.
#[derive(Clone, Copy)]
pub(crate) struct Pools {
    pub initial: Pool,
    pub last: Pool,
    pub checkpoint: Pool,
}
