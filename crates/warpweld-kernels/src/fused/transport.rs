//! The second part of a fused kernel, which sums the ranks' values.

use crate::element::Element;
use crate::matrix::PackCoord;

/// Turns this rank's packs of `x`, from any producer, into packs of the sum `s`.
///
/// A schedule calls the phases in the order in which they are declared here, and one thread takes a pack
/// through all of them. The transports across ranks are in [`collective`](crate::collective).
pub trait Transport<T: Element> {
    /// Whether every pack must go through [`Self::send`] before any is received.
    const SENDS: bool = false;

    /// Starts the handshake or passes the entry barrier.
    ///
    /// # Safety
    /// The whole grid calls this once, after the previous kernel has finished.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {}

    /// Sends a pack of `x` to the ranks that need it.
    ///
    /// # Safety
    /// The transport is open, and the pack exists and is this thread's.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn send(&self, _at: PackCoord, _x: T::Pack) {}

    /// Ends the sending. Returns false if this kernel has nothing more to do.
    ///
    /// # Safety
    /// The whole grid calls this once, and each thread has sent all its packs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish_sending(&self) -> bool {
        true
    }

    /// Returns some packs of `s`, and waits for other ranks if it must. Packs that do not exist come out as
    /// zeros. A schedule may ask for the same packs again until it releases them.
    ///
    /// # Safety
    /// The transport is open and has finished sending. The packs are this thread's, and lie in one row.
    unsafe fn receive<const N: usize>(&self, at: [PackCoord; N], x: [T::Pack; N]) -> [T::Pack; N];

    /// Waits until all ranks are known to have made the same call, or the call has failed. If the
    /// transport sends, a schedule calls this before it stores any output.
    ///
    /// # Safety
    /// The whole CTA calls this, because it is a CTA barrier.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn confirm(&self) {}

    /// Returns a received pack, or NaN if the call is known to have failed.
    #[cfg_attr(gpu, inline(always))]
    fn or_nan(&self, s: T::Pack) -> T::Pack {
        s
    }

    /// Frees the memory that a pack arrived in.
    ///
    /// # Safety
    /// This thread has received the pack, which exists, and will not ask for it again.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn release(&self, _at: PackCoord) {}

    /// Whether a schedule should release each pack as soon as it has arrived, ahead of the epilogue.
    #[cfg_attr(gpu, inline(always))]
    fn releases_early(&self) -> bool {
        false
    }

    /// Stores the packs of `y` that exist on the ranks that do not compute them.
    ///
    /// # Safety
    /// The transport is open. The packs are this thread's, and lie in one row.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn broadcast<const N: usize>(&self, _at: [PackCoord; N], _y: [T::Pack; N]) {}
}

/// The transport of a kernel on one GPU, for which `s` is `x`.
pub struct Local;

impl<T: Element> Transport<T> for Local {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn receive<const N: usize>(&self, _: [PackCoord; N], x: [T::Pack; N]) -> [T::Pack; N] {
        x
    }
}
