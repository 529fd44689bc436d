//! Values that all lanes of a warp share, in a form that lets ptxas use uniform registers.

use warpweld_simt::thread::thread_idx_x;
use warpweld_simt::warp::{WARP_SIZE, warp_shuffle_idx};

/// Passes a value that all lanes share through a shuffle, which tells ptxas that it is uniform.
/// ptxas then keeps what follows from the value in uniform registers, and knows that branches on it
/// do not diverge.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn uniform(value: u32) -> u32 {
    // SAFETY: the whole warp calls this function, as the shuffle needs.
    unsafe { warp_shuffle_idx(value, 0) }
}

/// This warp's index in its CTA, as a [`uniform`] value.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn warp_index() -> u32 {
    // SAFETY: the whole warp calls this function, as the shuffle needs.
    unsafe { uniform(thread_idx_x() / WARP_SIZE) }
}
