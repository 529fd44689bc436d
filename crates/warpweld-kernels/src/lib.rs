//! The device code of warpweld: compiled to PTX for a GPU, and natively for the simulator.
//!
//! A fused kernel is a source, an epilogue and a sink, which [`row`] walks over a matrix. This
//! crate has no stable interface. Use the `warpweld` crate.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]
// Loops over register arrays count to a constant, which is what lets them unroll.
#![allow(clippy::needless_range_loop)]

pub mod batch;
pub mod collective;
pub mod element;
pub mod matrix;
pub mod norm;
pub mod quant;
pub mod row;

use collective::{ANY_WORLD, AllReduceParams, one_shot, two_shot};
use half::{bf16, f16};
use quant::kernels::*;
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

    int8_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Int8, WIDE_PACKS>;
    fp8_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Fp8, WIDE_PACKS>;
    group_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Fp8Group, WIDE_PACKS>;
    square_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Fp8Square, WIDE_PACKS>;
    nvfp4_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Nvfp4, WIDE_PACKS>;
    mxfp4_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Mxfp4, WIDE_PACKS>;
    mxfp8_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Mxfp8, WIDE_PACKS>;
    measure_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Measure, WIDE_PACKS>;
    ragged_bf16(QuantizeParams), max_threads 1024 = tiles::<bf16, Any, 1>;
    int8_token_bf16(QuantizeParams), max_threads 2048 = rows::<bf16, Int8Token, Held<ROW_PACKS>, false>;
    fp8_token_bf16(QuantizeParams), max_threads 2048 = rows::<bf16, Fp8Token, Held<ROW_PACKS>, false>;
    fused_bf16(QuantizeParams), max_threads 512 = rows::<bf16, Any, Held<ROW_PACKS>, true>;
    fused_spread_bf16(QuantizeParams), max_threads 1024 = spread_rows::<bf16>;
    fused_streamed_bf16(QuantizeParams), max_threads 512 = rows::<bf16, Any, Streamed, true>;
    dequantize_bf16(DequantizeParams), max_threads 1536 = dequantize::<bf16>;

    int8_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Int8, WIDE_PACKS>;
    fp8_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Fp8, WIDE_PACKS>;
    group_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Fp8Group, WIDE_PACKS>;
    square_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Fp8Square, WIDE_PACKS>;
    nvfp4_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Nvfp4, WIDE_PACKS>;
    mxfp4_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Mxfp4, WIDE_PACKS>;
    mxfp8_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Mxfp8, WIDE_PACKS>;
    measure_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Measure, WIDE_PACKS>;
    ragged_f16(QuantizeParams), max_threads 1024 = tiles::<f16, Any, 1>;
    int8_token_f16(QuantizeParams), max_threads 2048 = rows::<f16, Int8Token, Held<ROW_PACKS>, false>;
    fp8_token_f16(QuantizeParams), max_threads 2048 = rows::<f16, Fp8Token, Held<ROW_PACKS>, false>;
    fused_f16(QuantizeParams), max_threads 512 = rows::<f16, Any, Held<ROW_PACKS>, true>;
    fused_spread_f16(QuantizeParams), max_threads 1024 = spread_rows::<f16>;
    fused_streamed_f16(QuantizeParams), max_threads 512 = rows::<f16, Any, Streamed, true>;
    dequantize_f16(DequantizeParams), max_threads 1536 = dequantize::<f16>;

    ragged_f32(QuantizeParams), max_threads 1024 = tiles::<f32, Any, 1>;
    fused_f32(QuantizeParams), max_threads 512 = rows::<f32, Any, Held<ROW_PACKS>, true>;
    fused_spread_f32(QuantizeParams), max_threads 1024 = spread_rows::<f32>;
    fused_streamed_f32(QuantizeParams), max_threads 512 = rows::<f32, Any, Streamed, true>;
    dequantize_f32(DequantizeParams), max_threads 1536 = dequantize::<f32>;

    nvfp4_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Nvfp4, WIDE_PACKS>;
    mxfp4_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Mxfp4, WIDE_PACKS>;
    ragged_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Any, 1>;
    nvfp4_global_scale(GlobalScaleParams), max_threads 32 = global_scale;
    relayout_scales(MoveScalesParams), max_threads 1024 = move_scales;
}
