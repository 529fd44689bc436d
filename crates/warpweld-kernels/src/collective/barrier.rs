//! A barrier across every block of every rank.
//!
//! Blocks count themselves in locally, and the last one tells the peers. So a link carries one word
//! and no atomic (which PCIe may lack), and the ranks' grids need not match.

use warpweld_simt::thread;

use super::Link;
use super::workspace::{ARRIVALS, BARRIER_FLAGS};

/// The two barriers of one call.
pub(super) struct Barriers<'a> {
    link: &'a Link,
    /// How many calls have used them, this one included.
    call: u32,
}

impl<'a> Barriers<'a> {
    /// # Safety
    /// As for [`Link`].
    #[inline(always)]
    pub unsafe fn new(link: &'a Link) -> Self {
        let own_flag = link.local.offset::<u32>(BARRIER_FLAGS[1]).at(link.rank);
        // SAFETY: the flag next changes when this very block has reached the second barrier.
        Self { link, call: unsafe { own_flag.load_relaxed_gpu() }.wrapping_add(1) }
    }

    /// Publishes this block's stores, and waits for everybody else's. Returns false, on the whole
    /// block, if a wait expired.
    ///
    /// # Safety
    /// As for [`Link`]. The whole block calls this, for barrier 0 and then, if that held, for 1.
    #[inline(always)]
    pub unsafe fn pass(&self, barrier: usize) -> bool {
        let Self { link, call } = *self;
        let flags = BARRIER_FLAGS[barrier];
        let mut expired = false;
        // SAFETY: the caller's duty.
        unsafe {
            thread::sync_threads();
            if thread::thread_idx_x() == 0 {
                let last = thread::grid_dim_x() - 1;
                thread::system_fence();
                if link.local.offset::<u32>(ARRIVALS).increment_relaxed_gpu(last) == last {
                    thread::system_fence();
                    let signal = |to: warpweld_simt::global::DevPtr<u8>| {
                        to.offset::<u32>(flags).at(link.rank).store_relaxed_sys(call);
                    };
                    link.for_each_peer(link.world, signal);
                    signal(link.local);
                }
            }
            let mut sender = thread::thread_idx_x();
            while sender < link.world {
                let flag = link.local.offset::<u32>(flags).at(sender);
                let awaited = |seen: &u32| (*seen != call).then_some(sender);
                let poll = |seen: &mut u32| *seen = flag.load_acquire_sys();
                expired |= !link.wait(&mut flag.load_acquire_sys(), awaited, poll);
                sender += thread::block_dim_x();
            }
            !thread::sync_threads_or(expired)
        }
    }
}
