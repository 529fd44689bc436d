//! The one way in which a block waits for anything outside it.

use warpweld_simt::global::DevPtr;
use warpweld_simt::{hint, thread};

use super::{FAILURES, PlanParams};

/// Marks a [status](PlanParams::status) whose peer was not late, but made another call.
pub const OUT_OF_STEP: u32 = 1 << 31;
/// A healthy wait ends before it first looks at the clock.
const POLLS_PER_CLOCK_READ: u32 = 32;

#[cfg_attr(gpu, inline(always))]
pub(super) fn failures(params: &PlanParams) -> DevPtr<u32> {
    params.workspace.offset(FAILURES)
}

/// # Safety
/// The workspace is live.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn is_poisoned(params: &PlanParams) -> bool {
    // SAFETY: the caller's duty.
    unsafe { failures(params).load_relaxed_gpu() != 0 }
}

/// The first thread to get here tells the host.
///
/// # Safety
/// The workspace and the status are live.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn poison(params: &PlanParams, status: u32) {
    // SAFETY: the caller's duty.
    unsafe {
        if failures(params).increment_relaxed_gpu(u32::MAX) == 0 {
            params.status.store_relaxed_sys(status);
        }
    }
}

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
    /// As for [`poison`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn gives_up(&mut self, params: &PlanParams, name: impl FnOnce() -> u32) -> bool {
        self.polls += 1;
        if self.polls == POLLS_PER_CLOCK_READ {
            self.polls = 0;
            let now = thread::global_timer();
            self.first_read = self.first_read.min(now);
            // SAFETY: the caller's duty.
            unsafe {
                if is_poisoned(params) {
                    return true;
                }
                if now - self.first_read > params.timeout_ns {
                    poison(params, name());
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
/// As for [`poison`], and the count is live.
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
