//! Lets a kernel that passes no barrier write its rank's addend into a staging area.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::thread;

use super::header::Header;

/// A place in the staging area of this rank that peers read after the next barrier.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct OwnArea {
    /// The header of this rank's workspace, or null if no area is given.
    pub header: Header,
    /// The place's address after an even and after an odd number of handshakes.
    pub starts: [DevPtr<u8>; 2],
    /// 1 if the area is also reached through a multicast mapping, which calls for an alias fence.
    pub aliased: u64,
}

impl OwnArea {
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn is_given(&self) -> bool {
        !self.header.0.is_null()
    }

    /// The address to store to. It is null on a poisoned rank, whose areas a late peer may still be reading.
    ///
    /// # Safety
    /// The area is given and live. The whole CTA calls this, after the previous kernel has finished.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn open(&self) -> DevPtr<u8> {
        // SAFETY: no count changes during a kernel that makes no handshake, and the whole CTA takes one branch.
        unsafe {
            let state = self.header.block_state(thread::block_idx_x());
            // The last handshake may have been no barrier, and so have had no alias fence.
            if self.aliased != 0 {
                if thread::thread_idx_x() == 0 {
                    thread::alias_fence();
                }
                thread::sync_threads();
            }
            let [even, odd] = self.starts;
            let start = if state.count.is_multiple_of(2) { even } else { odd };
            if state.poisoned { DevPtr::NULL } else { start }
        }
    }
}
