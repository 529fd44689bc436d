//! `cp.async`: copies from global to shared memory, which a thread starts and waits for later.
//!
//! The simulator reports a race if the destination is accessed before its copy has been waited for.

#[cfg(target_arch = "nvptx64")]
use core::arch::asm;

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::Write;

use crate::global::{DevPtr, Line};
use crate::shared::SharedPtr;
#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

/// Starts to copy 16 bytes if they are `wanted`, and otherwise to write 16 zeros. PTX:
/// `cp.async.cg.shared.global`.
///
/// # Safety
/// Both addresses are aligned to 16. `to` is in bounds, and no thread accesses it until the copy
/// has been waited for. `from` is readable if it is wanted.
#[inline(always)]
pub unsafe fn copy_or_zero(to: SharedPtr, from: DevPtr<Line>, wanted: bool) {
    on! {
        // SAFETY: the caller guarantees that `to` is valid and unused, and that `from` is readable
        // if wanted.
        gpu => unsafe {
            asm!("cp.async.cg.shared.global [{}], [{}], 16, {};", in(reg32) to.0,
                in(reg64) from.address(), in(reg32) 16 * u32::from(wanted), options(nostack))
        },
        // SAFETY: the caller guarantees that `from` is aligned, and readable if wanted.
        cpu => to.write_line(unsafe { from.load_if(wanted) }, Write::AsyncCopy),
    }
}

/// Closes a group of the copies that this thread has started since its last commit. The group may
/// be empty. PTX: `cp.async.commit_group`.
#[inline(always)]
pub fn commit() {
    on! {
        // SAFETY: the instruction has no address operand, and no precondition.
        gpu => unsafe { asm!("cp.async.commit_group;", options(nostack)) },
        cpu => _ = sim::shared_lines(|lines| Ok(lines.copies().commit())),
    }
}

/// Waits for all but this thread's latest `PENDING` groups. Other threads see the copied data only
/// after a barrier. PTX: `cp.async.wait_group`.
#[inline(always)]
pub fn wait<const PENDING: u32>() {
    on! {
        // SAFETY: the instruction has no address operand, and no precondition.
        gpu => unsafe { asm!("cp.async.wait_group {};", const PENDING, options(nostack)) },
        cpu => sim::shared_lines(|lines| {
            lines.copies().wait(PENDING);
            Ok(())
        }),
    }
}
