//! Copies from device memory to shared memory that a thread starts, and waits for later.
//!
//! On the simulator, touching a cell before its copy has been waited for is a fault.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::Write;

use crate::global::{DevPtr, Line};
use crate::shared::SharedPtr;
#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

/// Starts to copy a line if it is `wanted`, and else to write zeros.
/// PTX: `cp.async.cg.shared.global`.
///
/// # Safety
/// `to` is an aligned cell that nobody touches until the copy has been waited for. `from` is
/// aligned, and readable if it is wanted.
#[inline(always)]
pub unsafe fn copy_or_zero(to: SharedPtr, from: DevPtr<Line>, wanted: bool) {
    on! {
        // SAFETY: the caller's duty.
        gpu => unsafe {
            asm!("cp.async.cg.shared.global [{}], [{}], 16, {};", in(reg32) to.0,
                in(reg64) from.address(), in(reg32) 16 * u32::from(wanted), options(nostack))
        },
        // SAFETY: the caller's duty.
        cpu => to.write_line(unsafe { from.load_if(wanted) }, Write::AsyncCopy),
    }
}

/// Closes a group of the copies that this thread has started since the last one. It may be empty.
/// PTX: `cp.async.commit_group`.
#[inline(always)]
pub fn commit() {
    on! {
        // SAFETY: only counts.
        gpu => unsafe { asm!("cp.async.commit_group;", options(nostack)) },
        cpu => _ = sim::shared_lines(|lines| Ok(lines.copies().commit())),
    }
}

/// Waits for all but this thread's latest `PENDING` groups. Other threads see the copies after a
/// barrier. PTX: `cp.async.wait_group`.
#[inline(always)]
pub fn wait<const PENDING: u32>() {
    on! {
        // SAFETY: only waits.
        gpu => unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) },
        cpu => sim::shared_lines(|lines| {
            lines.copies().wait(PENDING);
            Ok(())
        }),
    }
}
