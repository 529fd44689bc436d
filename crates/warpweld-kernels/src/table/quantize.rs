//! The quantizers on one GPU. A kernel for one format needs aligned rows, and has no epilogue.
//!
//! `f32` has only the kernels for any format: it has twice the bytes to move, which hides their
//! extra instructions.

use crate::fused::{MultiPass, RegisterResident};
use crate::norm::classes::NoSteps;
use crate::quantizers::formats::*;
use crate::quantizers::{QuantizeParams, WIDE_PACKS, cluster_rows, narrow_tiles, rows, tiles};

kernels! {
    quantize:

    /// INT8 with a scale for the tensor.
    int8(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Int8, WIDE_PACKS>;
    /// FP8 with a scale for the tensor.
    fp8(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Fp8, WIDE_PACKS>;
    /// FP8 with a scale for each 1 x 128 group.
    fp8_per_group(QuantizeParams), max_threads [bf16: 1280, f16: 1280]
        = tiles::<T, Fp8PerGroup, WIDE_PACKS>;
    /// FP8 with a scale for each 128 x 128 block.
    fp8_per_block(QuantizeParams), max_threads [bf16: 1536, f16: 1536]
        = tiles::<T, Fp8PerBlock, WIDE_PACKS>;
    /// NVFP4.
    nvfp4(QuantizeParams), max_threads [bf16: 1280, f16: 1280, e4m3: 1024]
        = tiles::<T, Nvfp4, WIDE_PACKS>;
    /// MXFP4.
    mxfp4(QuantizeParams), max_threads [bf16: 1280, f16: 1280, e4m3: 1024]
        = tiles::<T, Mxfp4, WIDE_PACKS>;
    /// MXFP8.
    mxfp8(QuantizeParams), max_threads [bf16: 1280, f16: 1280] = tiles::<T, Mxfp8, WIDE_PACKS>;
    /// Finds the tensor's largest magnitude, for NVFP4's global scale.
    amax(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Amax, WIDE_PACKS>;
    /// NVFP4, MX or FP8 groups, on aligned rows that have an odd number of packs.
    narrow(QuantizeParams), max_threads [bf16: 1024, f16: 1024] = narrow_tiles::<T>;
    /// Any format that needs no whole row, on rows of any length and alignment.
    unaligned(QuantizeParams), max_threads [bf16: 1024, f16: 1024, f32: 1024, e4m3: 1024]
        = tiles::<T, Any, 1>;
    /// INT8 with a scale for each token.
    int8_per_token(QuantizeParams), packs 4, max_threads [bf16: 2048, f16: 2048]
        = rows::<T, Int8PerToken, RegisterResident<PACKS, NoSteps>, false>;
    /// FP8 with a scale for each token.
    fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 2048, f16: 2048]
        = rows::<T, Fp8PerToken, RegisterResident<PACKS, NoSteps>, false>;
    /// A residual, RMSNorm and a quantizer, with a CTA for each aligned row.
    fused(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024, f32: 512]
        = rows::<T, AnyButNvfp4PerToken, RegisterResident<PACKS>, true>;
    /// A residual, RMSNorm and a quantizer, with a cluster for each of a few aligned rows.
    fused_cluster(QuantizeParams), packs 1, max_threads [bf16: 1024, f16: 1024, f32: 1024]
        = cluster_rows::<T, AnyButNvfp4PerToken, RegisterResident<PACKS>>;
    /// A residual, RMSNorm and a quantizer, on rows of any length and alignment.
    fused_multi_pass(QuantizeParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = rows::<T, AnyButNvfp4PerToken, MultiPass, true>;
}
