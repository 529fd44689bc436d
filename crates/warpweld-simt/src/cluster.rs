//! The barrier of a thread block cluster (`sm_90` and later).

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.barrier.cluster.arrive.relaxed"]
    fn barrier_arrive_relaxed();
    #[link_name = "llvm.nvvm.barrier.cluster.wait"]
    fn barrier_wait();
}

/// Arrives at the barrier without waiting, and without ordering any access. PTX:
/// `barrier.cluster.arrive.relaxed`.
///
/// # Safety
/// The target is `sm_90` or later. Every thread of the cluster must call this and then [`wait`].
#[inline(always)]
pub unsafe fn arrive_relaxed() {
    on! {
        // SAFETY: the caller guarantees `sm_90`, and that the whole cluster arrives and then waits.
        gpu => unsafe { barrier_arrive_relaxed() },
        cpu => crate::sim::cluster_arrive(),
    }
}

/// Waits for the rest of the warp, and until the whole cluster has arrived. PTX:
/// `barrier.cluster.wait`.
///
/// # Safety
/// The target is `sm_90` or later. Every thread of the cluster must call [`arrive_relaxed`] and
/// then this.
#[inline(always)]
pub unsafe fn wait() {
    on! {
        // SAFETY: the caller guarantees `sm_90`, and that the whole cluster arrives and then waits.
        gpu => unsafe { barrier_wait() },
        cpu => crate::sim::cluster_wait(),
    }
}
