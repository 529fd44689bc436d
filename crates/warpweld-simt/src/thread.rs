//! A thread's indices in its one-dimensional grid, block barriers, fences and the clock.

#[cfg(target_arch = "nvptx64")]
use core::arch::{asm, nvptx};

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::{Fence, Scope};

use crate::arch::has_sm90;
#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

// Barriers are LLVM intrinsics because LLVM knows that those are convergent. It might duplicate an
// `asm!` into branches.
#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.all"]
    fn barrier_sync(barrier: u32);
    #[link_name = "llvm.nvvm.barrier.cta.red.or.all"]
    fn barrier_or(barrier: u32, predicate: bool) -> bool;
}

macro_rules! positions {
    ($($(#[$doc:meta])* $name:ident = $register:ident, $field:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name() -> u32 {
            on! {
                // SAFETY: this reads a special register that every target has.
                gpu => unsafe { nvptx::$register() },
                cpu => sim::position().$field,
            }
        }
    )*};
}

positions! {
    /// This thread's index in its block. PTX: `%tid.x`.
    thread_idx_x = _thread_idx_x, thread;
    /// The number of threads in a block. PTX: `%ntid.x`.
    block_dim_x = _block_dim_x, threads;
    /// This block's index in the grid. PTX: `%ctaid.x`.
    block_idx_x = _block_idx_x, block;
    /// The number of blocks in the grid. PTX: `%nctaid.x`.
    grid_dim_x = _grid_dim_x, blocks;
}

/// This thread's index in the grid.
#[inline(always)]
pub fn index_1d() -> u32 {
    block_idx_x() * block_dim_x() + thread_idx_x()
}

/// The number of threads in the grid.
#[inline(always)]
pub fn num_threads() -> u32 {
    grid_dim_x() * block_dim_x()
}

/// Waits for the whole block and orders its memory accesses, as `__syncthreads` does. PTX:
/// `barrier.sync`.
///
/// # Safety
/// Every thread of the block must make this call.
#[inline(always)]
pub unsafe fn sync_threads() {
    on! {
        // SAFETY: the caller guarantees that every thread of the block makes this call.
        gpu => unsafe { barrier_sync(0) },
        cpu => sim::block_barrier(0, |_| ()),
    }
}

/// Like [`sync_threads`], and returns whether any thread passed `true`. PTX: `barrier.red.or`.
///
/// # Safety
/// Every thread of the block must make this call.
#[inline(always)]
pub unsafe fn sync_threads_or(predicate: bool) -> bool {
    on! {
        // SAFETY: the caller guarantees that every thread of the block makes this call.
        gpu => unsafe { barrier_or(0, predicate) },
        cpu => sim::block_barrier(predicate.into(), |votes| votes.contains(&1)),
    }
}

/// Orders this thread's accesses as seen from any GPU or the host. PTX: `fence.acq_rel.sys`.
#[inline(always)]
pub fn system_fence() {
    on! {
        // SAFETY: a fence only orders accesses, and has no precondition.
        gpu => unsafe { asm!("fence.acq_rel.sys;", options(nostack)) },
        cpu => sim::fence(Fence::AcqRel(Scope::System)),
    }
}

/// Orders accesses through a multicast address against those through a unicast address of the same
/// bytes. The fence must lie on the synchronization path between the two. Before `sm_90` there is
/// no multicast, and this does nothing. PTX: `fence.proxy.alias`.
#[inline(always)]
pub fn alias_fence() {
    if has_sm90() {
        on! {
            // SAFETY: a fence only orders accesses, and has no precondition.
            gpu => unsafe { asm!("fence.proxy.alias;", options(nostack)) },
            cpu => sim::fence(Fence::Alias),
        }
    }
}

/// Reads a nanosecond clock that all SMs share. PTX: `%globaltimer`.
#[inline(always)]
pub fn global_timer() -> u64 {
    on! {
        gpu => {
            let now;
            // SAFETY: this only reads a special register. The `asm!` is not `pure`, because the
            // register changes by itself.
            unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nostack)) };
            now
        },
        cpu => sim::clock().as_nanos() as u64,
    }
}

/// Ends a failed iteration of a spin loop. It emits no instruction, but the simulator switches
/// threads here, so every spin loop needs it.
#[inline(always)]
pub fn spin_loop() {
    #[cfg(not(target_arch = "nvptx64"))]
    sim::poll();
}
