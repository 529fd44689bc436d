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

/// # Safety
/// A block is one warp, and there is a row for each.
#[inline(always)]
unsafe fn softmax_of_row(params: &SoftmaxParams) {
    let row_bytes = u64::from(params.columns) * size_of::<f32>() as u64;
    let row = params.rows.offset::<f32>(u64::from(thread::block_idx_x()) * row_bytes);
    let own = || (warp::lane_id()..params.columns).step_by(WARP_SIZE as usize).map(|at| row.at(at));
    let steepness = core::f32::consts::LOG2_E / params.temperature;
    // SAFETY: each lane touches its own elements of the row, and all lanes reach each shuffle.
    unsafe {
        let largest = over_warp(own().fold(f32::MIN, |most, x| most.max(x.load())), f32::max);
        let weight = |x: DevPtr<f32>| math::approximate_exp2((x.load() - largest) * steepness);
        let total = over_warp(own().map(weight).sum(), |a, b| a + b);
        own().for_each(|x| x.store(weight(x) / total));
    }
}

/// # Safety
/// The whole warp calls this together.
#[inline(always)]
unsafe fn over_warp(mut value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    for distance in [16, 8, 4, 2, 1] {
        // SAFETY: the caller's duty.
        value = combine(value, unsafe { warp::warp_shuffle_xor(value, distance) });
    }
    value
}
