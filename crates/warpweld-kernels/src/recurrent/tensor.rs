//! Addresses the per-token operands and the per-head vectors of a recurrent layer.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::tile::GlobalTile;

/// A tensor whose axes are tokens, heads (or groups), and a dense last axis.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HeadTensor {
    /// The address of the first element, or null for an argument that was not given.
    pub base: DevPtr<u8>,
    /// The stride in bytes from one token to the next.
    pub token_bytes: u64,
    /// The stride in bytes from one head to the next.
    pub head_bytes: u64,
}

impl HeadTensor {
    /// Whether the argument was given.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_given(&self) -> bool {
        !self.base.is_null()
    }

    /// The address of an element. `index` counts in units of 16 bits, whatever the type.
    #[cfg_attr(gpu, inline(always))]
    pub fn at(&self, token: u32, head: u32, index: u32) -> DevPtr<u16> {
        let bytes = u64::from(token) * self.token_bytes + u64::from(head) * self.head_bytes;
        self.base.offset::<u16>(bytes).at(index)
    }

    /// One head's matrix of `rows` tokens by `columns` elements, from `token` on.
    #[cfg_attr(gpu, inline(always))]
    pub fn global_tile(&self, token: u32, head: u32, rows: u32, columns: u32) -> GlobalTile {
        GlobalTile {
            base: self.at(token, head, 0).cast(),
            row_bytes: self.token_bytes,
            rows,
            columns,
        }
    }
}

/// Loads the `f32` at `index`, or returns 0 if the vector was not given.
///
/// # Safety
/// `vector` is null, or is readable at `index`.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn float_or_zero(vector: DevPtr<u32>, index: u32) -> f32 {
    // SAFETY: the vector is not null, so it is readable at `index`.
    if vector.is_null() { 0.0 } else { f32::from_bits(unsafe { vector.at(index).load() }) }
}
