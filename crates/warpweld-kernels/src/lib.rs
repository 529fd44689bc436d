//! The device code of warpweld: compiled to PTX for a GPU, and natively for the simulator.
//!
//! A fused kernel is a source, an epilogue and a sink, which [`row`] walks over a matrix. This
//! crate has no stable interface. Use the `warpweld` crate.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]
// Loops over register arrays count to a constant, which is what lets them unroll.
#![allow(clippy::needless_range_loop)]

pub mod collective;
pub mod element;
pub mod matrix;
pub mod norm;
pub mod quant;
pub mod row;

use collective::{ANY_WORLD, AllReduceParams, one_shot, two_shot};
use half::{bf16, f16};
use row::{Held, Streamed};

/// Packs of a row that a thread of the two-shot's aligned kernels keeps in registers.
pub const TWO_SHOT_PACKS: usize = 4;

warpweld_simt::entry_points! {
    one_shot_2_bf16(AllReduceParams), max_threads 1024 = one_shot::<bf16, Held<1>, 2>;
    one_shot_4_bf16(AllReduceParams), max_threads 1024 = one_shot::<bf16, Held<1>, 4>;
    one_shot_8_bf16(AllReduceParams), max_threads 1024 = one_shot::<bf16, Held<1>, 8>;
    one_shot_bf16(AllReduceParams), max_threads 512 = one_shot::<bf16, Held<1>, ANY_WORLD>;
    one_shot_streamed_bf16(AllReduceParams), max_threads 384 = one_shot::<bf16, Streamed, ANY_WORLD>;
    two_shot_bf16(AllReduceParams), max_threads 512 = two_shot::<bf16, Held<TWO_SHOT_PACKS>>;
    two_shot_streamed_bf16(AllReduceParams), max_threads 512 = two_shot::<bf16, Streamed>;

    one_shot_2_f16(AllReduceParams), max_threads 1024 = one_shot::<f16, Held<1>, 2>;
    one_shot_4_f16(AllReduceParams), max_threads 1024 = one_shot::<f16, Held<1>, 4>;
    one_shot_8_f16(AllReduceParams), max_threads 1024 = one_shot::<f16, Held<1>, 8>;
    one_shot_f16(AllReduceParams), max_threads 512 = one_shot::<f16, Held<1>, ANY_WORLD>;
    one_shot_streamed_f16(AllReduceParams), max_threads 384 = one_shot::<f16, Streamed, ANY_WORLD>;
    two_shot_f16(AllReduceParams), max_threads 512 = two_shot::<f16, Held<TWO_SHOT_PACKS>>;
    two_shot_streamed_f16(AllReduceParams), max_threads 512 = two_shot::<f16, Streamed>;

    one_shot_f32(AllReduceParams), max_threads 512 = one_shot::<f32, Held<1>, ANY_WORLD>;
    one_shot_streamed_f32(AllReduceParams), max_threads 384 = one_shot::<f32, Streamed, ANY_WORLD>;
    two_shot_f32(AllReduceParams), max_threads 512 = two_shot::<f32, Held<TWO_SHOT_PACKS>>;
    two_shot_streamed_f32(AllReduceParams), max_threads 512 = two_shot::<f32, Streamed>;
}
