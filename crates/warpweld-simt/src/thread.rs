//! A thread's place in its one-dimensional grid, block barriers, fences and time.

#[cfg(target_arch = "nvptx64")]
use core::arch::{asm, nvptx};

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::{Fence, Scope};

use crate::arch::has_sm90;
#[cfg(not(target_arch = "nvptx64"))]
use crate::sim;

// LLVM knows that these are convergent. It does not know that of `asm!`.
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
                // SAFETY: reads a special register that every target has.
                gpu => unsafe { nvptx::$register() },
                cpu => sim::position().$field,
            }
        }
    )*};
}

positions! {
    /// This thread's index in its block. PTX: `%tid.x`.
    thread_idx_x = _thread_idx_x, thread;
    /// Threads in a block. PTX: `%ntid.x`.
    block_dim_x = _block_dim_x, threads;
    /// This block's index in the grid. PTX: `%ctaid.x`.
    block_idx_x = _block_idx_x, block;
    /// Blocks in the grid. PTX: `%nctaid.x`.
    grid_dim_x = _grid_dim_x, blocks;
}

/// This thread's index in the grid.
#[inline(always)]
pub fn index_1d() -> u32 {
    block_idx_x() * block_dim_x() + thread_idx_x()
}

/// Threads in the grid.
#[inline(always)]
pub fn num_threads() -> u32 {
    grid_dim_x() * block_dim_x()
}

/// Waits for the block, and orders its memory accesses. PTX: `barrier.sync`.
///
/// # Safety
/// Every thread of the block must make this call.
#[inline(always)]
pub unsafe fn sync_threads() {
    on! {
        // SAFETY: the caller brings the whole block.
        gpu => unsafe { barrier_sync(0) },
        cpu => sim::block_barrier(0, |_| ()),
    }
}

/// [`sync_threads`] that also tells whether any thread passed `true`. PTX: `barrier.red.or`.
///
/// # Safety
/// Every thread of the block must make this call.
#[inline(always)]
pub unsafe fn sync_threads_or(predicate: bool) -> bool {
    on! {
        // SAFETY: the caller brings the whole block.
        gpu => unsafe { barrier_or(0, predicate) },
        cpu => sim::block_barrier(predicate.into(), |votes| votes.contains(&1)),
    }
}

/// Orders this thread's accesses as seen from any GPU or the host. PTX: `fence.acq_rel.sys`.
#[inline(always)]
pub fn system_fence() {
    on! {
        // SAFETY: a fence changes no state.
        gpu => unsafe { asm!("fence.acq_rel.sys;", options(nostack)) },
        cpu => sim::fence(Fence::AcqRel(Scope::System)),
    }
}

/// Orders accesses through a multicast address against those through a unicast address of the same
/// bytes, if it lies on the path between them. Before `sm_90` there is no multicast, and this does
/// nothing. PTX: `fence.proxy.alias`.
#[inline(always)]
pub fn alias_fence() {
    if has_sm90() {
        on! {
            // SAFETY: a fence changes no state.
            gpu => unsafe { asm!("fence.proxy.alias;", options(nostack)) },
            cpu => sim::fence(Fence::Alias),
        }
    }
}

/// Nanoseconds on a clock that all multiprocessors share. PTX: `%globaltimer`.
#[inline(always)]
pub fn global_timer() -> u64 {
    on! {
        gpu => {
            let now;
            // SAFETY: reads a special register. Not `pure`, because it changes by itself.
            unsafe { asm!("mov.u64 {}, %globaltimer;", out(reg64) now, options(nostack)) };
            now
        },
        cpu => sim::clock().as_nanos() as u64,
    }
}

/// Ends a fruitless turn of a spin loop. It is no instruction, but the simulator switches here.
#[inline(always)]
pub fn spin_loop() {
    #[cfg(not(target_arch = "nvptx64"))]
    sim::poll();
}
