//! The pools that states are read from and written to.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use warpweld_simt::global::DevPtr;

use crate::choices;
use crate::element::Half;

choices! {
    /// The type in which states are stored.
    StateType {
        /// `f32`, in which kernels also compute them.
        F32 = 0,
        /// `bf16`, rounded stochastically.
        BF16 = 1,
        /// `f16`, rounded stochastically.
        F16 = 2,
    }
}

impl StateType {
    /// The size of an element.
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

/// A tensor of slots at a fixed stride. For an argument that was not given, the pool has no slots.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Pool {
    /// The address of the first slot.
    pub base: DevPtr<u8>,
    /// The stride in bytes from one slot to the next.
    pub slot_bytes: u64,
    /// The number of slots that hold data, below 2^31.
    pub slots: u32,
    /// The lowest slot number that is an error. If the argument was not given, this is 2^31.
    pub limit: u32,
}

impl Pool {
    /// The pool of an argument that was not given.
    pub const ABSENT: Self = Self { base: DevPtr::NULL, slot_bytes: 0, slots: 0, limit: 1 << 31 };

    /// Whether a slot number is an error: neither in the pool nor negative.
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

/// Three pools of contiguous states of `[heads, rows, columns]`, each aligned to 16 bytes. The
/// three may be the same pool.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct States {
    /// The pool that sequences start from.
    pub initial: Pool,
    /// The pool that receives the last states.
    pub last: Pool,
    /// The pool that receives the checkpoints.
    pub checkpoint: Pool,
    /// The type of the elements in all three pools.
    pub element: StateType,
    /// An unused word that fills the struct's padding.
    pub padding: u32,
}

impl States {
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn pools(&self) -> Pools {
        Pools { initial: self.initial, last: self.last, checkpoint: self.checkpoint }
    }
}

/// A call's three pools, whatever kind of state their slots hold.
#[derive(Clone, Copy)]
pub(crate) struct Pools {
    pub initial: Pool,
    pub last: Pool,
    pub checkpoint: Pool,
}
