//! Programmatic dependent launch. Before `sm_90` kernels never overlap, and these calls do nothing.

use crate::arch::has_sm90;

/// Waits until the kernels before this one have finished and their writes show.
/// PTX: `griddepcontrol.wait`.
#[inline(always)]
pub fn wait_for_predecessor() {
    if has_sm90() {
        on! {
            // SAFETY: only waits. It clobbers memory, so no access moves above it.
            gpu => unsafe { core::arch::asm!("griddepcontrol.wait;", options(nostack)) },
            cpu => crate::sim::wait_for_predecessor(),
        }
    }
}

/// Lets the next kernel start once every block has called this or exited. A block's first call
/// counts for all its threads. It publishes nothing.
/// PTX: `griddepcontrol.launch_dependents`.
#[inline(always)]
pub fn launch_dependents() {
    if has_sm90() {
        on! {
            // SAFETY: a hint to the scheduler.
            gpu => unsafe { core::arch::asm!("griddepcontrol.launch_dependents;", options(nostack)) },
            cpu => crate::sim::release_dependents(),
        }
    }
}

/// Waits for the kernels before this one, and then lets the next start. That suits a kernel which
/// waits for nothing else.
#[inline(always)]
pub fn follow_predecessor() {
    wait_for_predecessor();
    launch_dependents();
}
