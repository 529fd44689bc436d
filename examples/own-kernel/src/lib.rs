//! The kernel: a softmax of each row, by one warp. This crate is compiled for the GPU and for the host.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::warp::{self, WARP_SIZE};
use warpweld_simt::{math, thread};

warpweld_simt::entry_points! {
    softmax(SoftmaxParams), max_threads 32 = softmax_of_row;
}

/// The kernel's only argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SoftmaxParams {
    /// Contiguous rows, which are replaced by their softmax.
    pub rows: DevPtr<f32>,
    /// The length of a row.
    pub columns: u32,
    /// The logits are divided by this.
    pub temperature: f32,
}

/// Replaces the block's row by its softmax.
///
/// # Safety
/// Each block is one warp, and `params.rows` has a row for each block.
#[inline(always)]
unsafe fn softmax_of_row(params: &SoftmaxParams) {
    let row_bytes = u64::from(params.columns) * size_of::<f32>() as u64;
    let row = params.rows.offset::<f32>(u64::from(thread::block_idx_x()) * row_bytes);
    let lane_elements =
        || (warp::lane_id()..params.columns).step_by(WARP_SIZE as usize).map(|at| row.at(at));
    let log2_scale = core::f32::consts::LOG2_E / params.temperature;
    // SAFETY: each lane touches its own elements of the row, and all lanes reach each shuffle.
    unsafe {
        let largest =
            warp_reduce(lane_elements().fold(f32::MIN, |most, x| most.max(x.load())), f32::max);
        let weight = |x: DevPtr<f32>| math::approximate_exp2((x.load() - largest) * log2_scale);
        let total = warp_reduce(lane_elements().map(weight).sum(), |a, b| a + b);
        lane_elements().for_each(|x| x.store(weight(x) / total));
    }
}

/// Combines the values of all lanes, and returns the result to each.
///
/// # Safety
/// The whole warp calls this together.
#[inline(always)]
unsafe fn warp_reduce(mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for distance in [16, 8, 4, 2, 1] {
        // SAFETY: the whole warp calls this function, and every lane runs the same loop.
        value = combine(value, unsafe { warp::warp_shuffle_xor(value, distance) });
    }
    value
}
