//! Values that all lanes of a warp share, in a form that lets ptxas use uniform registers.

use warpweld_simt::thread::thread_idx_x;
use warpweld_simt::warp::{WARP_SIZE, warp_shuffle_idx};

/// A value that all lanes have, in a form that tells the assembler so. It then keeps what follows from
/// the value in the warp's uniform registers, and knows that branches on it do not diverge.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn uniform(value: u32) -> u32 {
    // SAFETY: the caller's duty.
    unsafe { warp_shuffle_idx(value, 0) }
}

/// This warp's index in its block, as a [`uniform`] value.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn warp_index() -> u32 {
    // SAFETY: the caller's duty.
    unsafe { uniform(thread_idx_x() / WARP_SIZE) }
}
