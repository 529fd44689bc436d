//! Shuffles, reductions and barriers among the 32 lanes of a warp. Blocks consist of whole warps,
//! so all lanes take part.

/// The number of lanes in a warp.
pub const WARP_SIZE: u32 = 32;

#[cfg(target_arch = "nvptx64")]
unsafe extern "C" {
    #[link_name = "llvm.nvvm.shfl.sync.bfly.f32"]
    fn shuffle_butterfly(mask: u32, value: f32, lane_mask: u32, clamp: u32) -> f32;
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    fn shuffle_index(mask: u32, value: u32, lane: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    fn barrier(mask: u32);
    #[link_name = "llvm.nvvm.redux.sync.umax"]
    fn reduce_max(value: u32, mask: u32) -> u32;
    #[link_name = "llvm.nvvm.redux.sync.add"]
    fn reduce_sum(value: u32, mask: u32) -> u32;
}

/// This thread's index in its warp.
#[inline(always)]
pub fn lane_id() -> u32 {
    crate::thread::thread_idx_x() % WARP_SIZE
}

/// The `value` of lane `lane_id() ^ lane_mask`. PTX: `shfl.sync.bfly`.
///
/// # Safety
/// Every lane of the warp must make this call, with a `lane_mask` below 32.
#[inline(always)]
pub unsafe fn warp_shuffle_xor(value: f32, lane_mask: u32) -> f32 {
    on! {
        // SAFETY: the caller guarantees that every lane makes this call, as the full mask requires.
        gpu => unsafe { shuffle_butterfly(u32::MAX, value, lane_mask, WARP_SIZE - 1) },
        cpu => {
            let partner = (lane_id() ^ lane_mask) as usize;
            f32::from_bits(crate::sim::warp_exchange([value.to_bits()], |lanes| lanes[partner][0]))
        },
    }
}

/// The `value` of lane `lane % 32`. PTX: `shfl.sync.idx`.
///
/// # Safety
/// Every lane of the warp must make this call.
#[inline(always)]
pub unsafe fn warp_shuffle_idx(value: u32, lane: u32) -> u32 {
    on! {
        // SAFETY: the caller guarantees that every lane makes this call, as the full mask requires.
        gpu => unsafe { shuffle_index(u32::MAX, value, lane, WARP_SIZE - 1) },
        cpu => crate::sim::warp_exchange([value], |lanes| lanes[(lane % WARP_SIZE) as usize][0]),
    }
}

/// Waits for the warp, and orders its accesses to shared memory. PTX: `bar.warp.sync`.
///
/// # Safety
/// Every lane of the warp must make this call.
#[inline(always)]
pub unsafe fn sync_warp() {
    on! {
        // SAFETY: the caller guarantees that every lane makes this call, as the full mask requires.
        gpu => unsafe { barrier(u32::MAX) },
        cpu => crate::sim::warp_exchange([], |_| ()),
    }
}

/// The largest `value` in the warp. PTX: `redux.sync.max.u32`.
///
/// # Safety
/// Every lane of the warp must make this call.
#[inline(always)]
pub unsafe fn warp_reduce_max(value: u32) -> u32 {
    on! {
        // SAFETY: the caller guarantees that every lane makes this call, as the full mask requires.
        gpu => unsafe { reduce_max(value, u32::MAX) },
        cpu => crate::sim::warp_exchange([value], |lanes| lanes.iter().fold(0, |max, l| l[0].max(max))),
    }
}

/// The wrapping sum of the warp's values. PTX: `redux.sync.add.s32`.
///
/// # Safety
/// Every lane of the warp must make this call.
#[inline(always)]
pub unsafe fn warp_reduce_sum(value: u32) -> u32 {
    on! {
        // SAFETY: the caller guarantees that every lane makes this call, as the full mask requires.
        gpu => unsafe { reduce_sum(value, u32::MAX) },
        cpu => crate::sim::warp_exchange([value], |lanes| {
            lanes.iter().fold(0, |sum, lane| lane[0].wrapping_add(sum))
        }),
    }
}
