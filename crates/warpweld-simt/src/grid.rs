//! Programmatic dependent launch (PDL). Before `sm_90` a stream's kernels never overlap, and these
//! calls do nothing.

use crate::arch::has_sm90;

/// Waits until the stream's earlier kernels have finished and their writes are visible. PTX:
/// `griddepcontrol.wait`.
#[inline(always)]
pub fn wait_for_predecessor() {
    if has_sm90() {
        on! {
            // SAFETY: the instruction only waits. The `asm!` clobbers memory, so no access moves
            // above it.
            gpu => unsafe { core::arch::asm!("griddepcontrol.wait;", options(nostack)) },
            cpu => crate::sim::wait_for_predecessor(),
        }
    }
}

/// Lets the next kernel start once every block has called this or exited. A block's first call
/// counts for all its threads. It makes no write visible. PTX: `griddepcontrol.launch_dependents`.
#[inline(always)]
pub fn launch_dependents() {
    if has_sm90() {
        on! {
            // SAFETY: the instruction is only a hint to the scheduler, and accesses no memory.
            gpu => unsafe { core::arch::asm!("griddepcontrol.launch_dependents;", options(nostack)) },
            cpu => crate::sim::release_dependents(),
        }
    }
}

/// Waits for the stream's earlier kernels, and then lets the next kernel start. Use it in a kernel
/// that waits for nothing else.
#[inline(always)]
pub fn follow_predecessor() {
    wait_for_predecessor();
    launch_dependents();
}
