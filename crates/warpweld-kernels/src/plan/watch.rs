//! The one way in which a block waits for anything outside it.

use warpweld_simt::global::DevPtr;
use warpweld_simt::{hint, thread};

use super::{PlanParams, handshake};

/// A healthy wait ends before it first looks at the clock.
const POLLS_PER_CLOCK_READ: u32 = 32;

/// The deadline of one wait.
pub(super) struct Watch {
    polls: u32,
    first_read: u64,
}

impl Watch {
    #[cfg_attr(gpu, inline(always))]
    pub fn new() -> Self {
        Self { polls: hint::opaque(0), first_read: u64::MAX }
    }

    /// Ends a poll that was in vain, and tells whether to give up.
    ///
    /// # Safety
    /// As for [`interpret`](super::interpret).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn gives_up(&mut self, params: &PlanParams, name: impl FnOnce() -> u32) -> bool {
        self.polls += 1;
        if self.polls == POLLS_PER_CLOCK_READ {
            self.polls = 0;
            let now = thread::global_timer();
            self.first_read = self.first_read.min(now);
            // SAFETY: the caller's duty.
            unsafe {
                if params.header.is_poisoned() {
                    return true;
                }
                if now - self.first_read > params.timeout_ns {
                    handshake::withdraw(params);
                    params.header.poison(params.status, name());
                    return true;
                }
            }
        }
        thread::spin_loop();
        false
    }
}

/// Waits until a count that wraps has reached `target`, and acquires it. Tells whether that failed.
///
/// # Safety
/// As for [`interpret`](super::interpret), and the count is live.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn misses(
    params: &PlanParams,
    count: DevPtr<u32>,
    target: u32,
    name: u32,
) -> bool {
    let mut watch = Watch::new();
    // SAFETY: the caller's duty.
    unsafe {
        while (count.load_acquire_sys().wrapping_sub(target) as i32) < 0 {
            if watch.gives_up(params, || name) {
                return true;
            }
        }
    }
    false
}
