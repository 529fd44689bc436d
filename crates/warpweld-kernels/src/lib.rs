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
pub mod mamba2;
pub mod matrix;
pub mod norm;
pub mod plan;
pub mod quant;
pub mod recurrent;
pub mod row;
pub mod tile;

use collective::lamport::{ANY_WORLD, LamportParams, one_shot, two_shot};
use collective::{
    CopyParams, CountParams, SumParams, SumRowsParams, add_to_count, copy, sum, sum_rows,
};
use half::{bf16, f16};
use mamba2::chunk_scan::{ChunkScanParams, chunk_scan};
use mamba2::conv::{ConvParams, conv};
use mamba2::decode::{DecodeParams, decode};
use mamba2::gated_norm::{GatedNormParams, gated_norm};
use mamba2::scan::{ScanParams, scan};
use plan::{PlanCopyParams, PlanParams};
use quant::kernels::*;
use row::{MultiPass, RegisterResident};

/// An enum that any bits are valid for, as a kernel's parameter needs.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $choice:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(u32);

        impl $name {
            $($(#[$about])* pub const $choice: Self = Self($value);)*
        }
    };
}

use choices;

warpweld_simt::entry_points! {
    lamport_one_2_bf16(LamportParams), max_threads 1024 = one_shot::<bf16, RegisterResident<1>, 2>;
    lamport_one_4_bf16(LamportParams), max_threads 1024 = one_shot::<bf16, RegisterResident<1>, 4>;
    lamport_one_8_bf16(LamportParams), max_threads 1024 = one_shot::<bf16, RegisterResident<1>, 8>;
    lamport_one_bf16(LamportParams), max_threads 512 = one_shot::<bf16, RegisterResident<1>, ANY_WORLD>;
    lamport_one_streamed_bf16(LamportParams), max_threads 384 = one_shot::<bf16, MultiPass, ANY_WORLD>;
    lamport_two_bf16(LamportParams), max_threads 640 = two_shot::<bf16, RegisterResident<1>>;
    lamport_two_streamed_bf16(LamportParams), max_threads 512 = two_shot::<bf16, MultiPass>;
    sum_bf16(SumParams), max_threads 768 = sum::<bf16>;
    sum_rows_spread_bf16(SumRowsParams), max_threads 1024 = sum_rows::<bf16, RegisterResident<1>, 4, false>;
    sum_rows_bf16(SumRowsParams), max_threads 1024 = sum_rows::<bf16, RegisterResident<2>, 2, false>;
    sum_rows_quantized_bf16(SumRowsParams), max_threads 512 = sum_rows::<bf16, RegisterResident<ROW_PACKS>, 2, true>;
    sum_rows_streamed_bf16(SumRowsParams), max_threads 512 = sum_rows::<bf16, MultiPass, 4, true>;

    lamport_one_2_f16(LamportParams), max_threads 1024 = one_shot::<f16, RegisterResident<1>, 2>;
    lamport_one_4_f16(LamportParams), max_threads 1024 = one_shot::<f16, RegisterResident<1>, 4>;
    lamport_one_8_f16(LamportParams), max_threads 1024 = one_shot::<f16, RegisterResident<1>, 8>;
    lamport_one_f16(LamportParams), max_threads 512 = one_shot::<f16, RegisterResident<1>, ANY_WORLD>;
    lamport_one_streamed_f16(LamportParams), max_threads 384 = one_shot::<f16, MultiPass, ANY_WORLD>;
    lamport_two_f16(LamportParams), max_threads 640 = two_shot::<f16, RegisterResident<1>>;
    lamport_two_streamed_f16(LamportParams), max_threads 512 = two_shot::<f16, MultiPass>;
    sum_f16(SumParams), max_threads 768 = sum::<f16>;
    sum_rows_spread_f16(SumRowsParams), max_threads 1024 = sum_rows::<f16, RegisterResident<1>, 4, false>;
    sum_rows_f16(SumRowsParams), max_threads 1024 = sum_rows::<f16, RegisterResident<2>, 2, false>;
    sum_rows_quantized_f16(SumRowsParams), max_threads 512 = sum_rows::<f16, RegisterResident<ROW_PACKS>, 2, true>;
    sum_rows_streamed_f16(SumRowsParams), max_threads 512 = sum_rows::<f16, MultiPass, 4, true>;

    lamport_one_f32(LamportParams), max_threads 512 = one_shot::<f32, RegisterResident<1>, ANY_WORLD>;
    lamport_one_streamed_f32(LamportParams), max_threads 384 = one_shot::<f32, MultiPass, ANY_WORLD>;
    lamport_two_f32(LamportParams), max_threads 640 = two_shot::<f32, RegisterResident<1>>;
    lamport_two_streamed_f32(LamportParams), max_threads 512 = two_shot::<f32, MultiPass>;
    sum_f32(SumParams), max_threads 768 = sum::<f32>;
    sum_rows_spread_f32(SumRowsParams), max_threads 768 = sum_rows::<f32, RegisterResident<1>, 2, false>;
    sum_rows_f32(SumRowsParams), max_threads 768 = sum_rows::<f32, RegisterResident<2>, 1, false>;
    sum_rows_quantized_f32(SumRowsParams), max_threads 384 = sum_rows::<f32, RegisterResident<ROW_PACKS>, 1, true>;
    sum_rows_streamed_f32(SumRowsParams), max_threads 384 = sum_rows::<f32, MultiPass, 4, true>;

    copy_parts(CopyParams), max_threads 768 = copy;
    count_handshakes(CountParams), max_threads 1024 = add_to_count;

    plan_interpreter(PlanParams), max_threads 1024 = plan::interpret;
    plan_copy(PlanCopyParams), max_threads 1024 = plan::copy_parts;

    int8_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Int8, WIDE_PACKS>;
    fp8_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Fp8, WIDE_PACKS>;
    group_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Fp8Group, WIDE_PACKS>;
    square_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Fp8Square, WIDE_PACKS>;
    nvfp4_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Nvfp4, WIDE_PACKS>;
    mxfp4_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Mxfp4, WIDE_PACKS>;
    mxfp8_bf16(QuantizeParams), max_threads 1280 = tiles::<bf16, Mxfp8, WIDE_PACKS>;
    measure_bf16(QuantizeParams), max_threads 1536 = tiles::<bf16, Measure, WIDE_PACKS>;
    ragged_bf16(QuantizeParams), max_threads 1024 = tiles::<bf16, Any, 1>;
    int8_token_bf16(QuantizeParams), max_threads 2048 = rows::<bf16, Int8Token, RegisterResident<ROW_PACKS>, false>;
    fp8_token_bf16(QuantizeParams), max_threads 2048 = rows::<bf16, Fp8Token, RegisterResident<ROW_PACKS>, false>;
    fused_bf16(QuantizeParams), max_threads 512 = rows::<bf16, Any, RegisterResident<ROW_PACKS>, true>;
    fused_spread_bf16(QuantizeParams), max_threads 1024 = spread_rows::<bf16>;
    fused_streamed_bf16(QuantizeParams), max_threads 512 = rows::<bf16, Any, MultiPass, true>;
    dequantize_bf16(DequantizeParams), max_threads 1280 = dequantize::<bf16>;

    int8_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Int8, WIDE_PACKS>;
    fp8_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Fp8, WIDE_PACKS>;
    group_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Fp8Group, WIDE_PACKS>;
    square_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Fp8Square, WIDE_PACKS>;
    nvfp4_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Nvfp4, WIDE_PACKS>;
    mxfp4_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Mxfp4, WIDE_PACKS>;
    mxfp8_f16(QuantizeParams), max_threads 1280 = tiles::<f16, Mxfp8, WIDE_PACKS>;
    measure_f16(QuantizeParams), max_threads 1536 = tiles::<f16, Measure, WIDE_PACKS>;
    ragged_f16(QuantizeParams), max_threads 1024 = tiles::<f16, Any, 1>;
    int8_token_f16(QuantizeParams), max_threads 2048 = rows::<f16, Int8Token, RegisterResident<ROW_PACKS>, false>;
    fp8_token_f16(QuantizeParams), max_threads 2048 = rows::<f16, Fp8Token, RegisterResident<ROW_PACKS>, false>;
    fused_f16(QuantizeParams), max_threads 512 = rows::<f16, Any, RegisterResident<ROW_PACKS>, true>;
    fused_spread_f16(QuantizeParams), max_threads 1024 = spread_rows::<f16>;
    fused_streamed_f16(QuantizeParams), max_threads 512 = rows::<f16, Any, MultiPass, true>;
    dequantize_f16(DequantizeParams), max_threads 1280 = dequantize::<f16>;

    ragged_f32(QuantizeParams), max_threads 1024 = tiles::<f32, Any, 1>;
    fused_f32(QuantizeParams), max_threads 512 = rows::<f32, Any, RegisterResident<ROW_PACKS>, true>;
    fused_spread_f32(QuantizeParams), max_threads 1024 = spread_rows::<f32>;
    fused_streamed_f32(QuantizeParams), max_threads 512 = rows::<f32, Any, MultiPass, true>;
    dequantize_f32(DequantizeParams), max_threads 1280 = dequantize::<f32>;

    nvfp4_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Nvfp4, WIDE_PACKS>;
    mxfp4_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Mxfp4, WIDE_PACKS>;
    ragged_e4m3(QuantizeParams), max_threads 1024 = fp8_tiles::<Any, 1>;
    nvfp4_global_scale(GlobalScaleParams), max_threads 32 = global_scale;
    relayout_scales(MoveScalesParams), max_threads 1024 = move_scales;

    scan_64_bf16(ScanParams), max_threads 256, on sm_90a 384 = scan::<bf16, 1>;
    scan_128_bf16(ScanParams), max_threads 256, on sm_90a 384 = scan::<bf16, 2>;
    scan_256_bf16(ScanParams), max_threads 256, on sm_90a 384 = scan::<bf16, 4>;
    chunk_scan_bf16(ChunkScanParams), max_threads 512 = chunk_scan::<bf16, 0>;
    chunk_scan_twins_bf16(ChunkScanParams), max_threads 512 = chunk_scan::<bf16, 4>;
    chunk_scan_80_bf16(ChunkScanParams), max_threads 512 = chunk_scan::<bf16, 1>;
    decode_bf16(DecodeParams), max_threads 512 = decode::<bf16>;
    conv_bf16(ConvParams), max_threads 512 = conv::<bf16>;
    gated_norm_bf16(GatedNormParams), max_threads 1024 = gated_norm::<bf16>;

    scan_64_f16(ScanParams), max_threads 256, on sm_90a 384 = scan::<f16, 1>;
    scan_128_f16(ScanParams), max_threads 256, on sm_90a 384 = scan::<f16, 2>;
    scan_256_f16(ScanParams), max_threads 256, on sm_90a 384 = scan::<f16, 4>;
    chunk_scan_f16(ChunkScanParams), max_threads 512 = chunk_scan::<f16, 0>;
    chunk_scan_twins_f16(ChunkScanParams), max_threads 512 = chunk_scan::<f16, 4>;
    chunk_scan_80_f16(ChunkScanParams), max_threads 512 = chunk_scan::<f16, 1>;
    decode_f16(DecodeParams), max_threads 512 = decode::<f16>;
    conv_f16(ConvParams), max_threads 512 = conv::<f16>;
    gated_norm_f16(GatedNormParams), max_threads 1024 = gated_norm::<f16>;
}
