//! The activations. A kernel branches to its function at run time, once for several packs.
//!
//! A kernel that is not `ungated` or named after a function computes every activation. The `ungated` ones have
//! twice the loads of their one input in flight. They lack f16, whose formulas take longer than its loads.

use crate::activation::{self, ActivationParams, Only, Plain, clamped, clusters, packed, tiles};
use crate::quantizers::TILE_STEPS;
use crate::quantizers::formats::{Any, Fp8PerGroup, Fp8PerToken, Nvfp4, Nvfp4PerToken};

kernels! {
    activation:

    /// To a plain output.
    plain(ActivationParams), packs 1, max_threads [bf16: 1280, f16: 1024]
        = tiles::<T, Plain, true, PACKS, 2, true>;
    /// GELU or ReLU² to a plain output.
    plain_ungated(ActivationParams), packs 1, max_threads [bf16: 1280]
        = tiles::<T, Plain, false, PACKS, 4, true>;
    /// Any activation of a few rows, to a plain output.
    plain_few(ActivationParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = tiles::<T, Plain, true, PACKS, 1, true>;
    /// To FP8 with a scale for each 1 x 128 group.
    fp8_per_group(ActivationParams), packs 2, max_threads [bf16: 1024]
        = tiles::<T, Only<Fp8PerGroup>, true, PACKS, 1, true>;
    /// The same for GELU or ReLU².
    fp8_per_group_ungated(ActivationParams), packs 2, max_threads [bf16: 1024]
        = tiles::<T, Only<Fp8PerGroup>, false, PACKS, 2, true>;
    /// The same for any activation of a few rows.
    fp8_per_group_few(ActivationParams), packs 1, max_threads [bf16: 1024]
        = tiles::<T, Only<Fp8PerGroup>, true, PACKS, 1, true>;
    /// To NVFP4.
    nvfp4(ActivationParams), packs 2, max_threads [bf16: 1024]
        = tiles::<T, Only<Nvfp4>, true, PACKS, 1, true>;
    /// The same for GELU or ReLU².
    nvfp4_ungated(ActivationParams), packs 2, max_threads [bf16: 1024]
        = tiles::<T, Only<Nvfp4>, false, PACKS, 2, true>;
    /// The same for any activation of a few rows.
    nvfp4_few(ActivationParams), packs 1, max_threads [bf16: 1024]
        = tiles::<T, Only<Nvfp4>, true, PACKS, 1, true>;
    /// To any outputs that need no whole row and no 128 x 128 block.
    aligned(ActivationParams), packs 2, max_threads [bf16: 768, f16: 768]
        = tiles::<T, Any, true, PACKS, 1, true>;
    /// To any outputs that need no whole row, on rows of any length and alignment.
    unaligned(ActivationParams), packs 1, max_threads [bf16: 1024, f16: 1024, f32: 1024]
        = tiles::<T, Any, true, PACKS, TILE_STEPS, false>;
    /// To FP8 with a scale for each token.
    fp8_per_token(ActivationParams), packs 4, max_threads [bf16: 1024]
        = packed::<T, Only<Fp8PerToken>, true, 2, { PACKS / 2 }>;
    /// The same for GELU or ReLU².
    fp8_per_token_ungated(ActivationParams), packs 4, max_threads [bf16: 1536]
        = packed::<T, Only<Fp8PerToken>, false, 2, { PACKS / 2 }>;
    /// The same for any activation of a few rows.
    fp8_per_token_few(ActivationParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = clusters::<T, Only<Fp8PerToken>, PACKS>;
    /// To NVFP4 with a global scale that it computes for each token.
    nvfp4_per_token(ActivationParams), packs 4, max_threads [bf16: 1024]
        = packed::<T, Only<Nvfp4PerToken>, true, 2, { PACKS / 2 }>;
    /// GELU of many rows, to FP8 in groups, in fewer instructions for each element.
    gelu_fp8_per_group(ActivationParams), packs 8, max_threads [bf16: 1024]
        = packed::<T, Only<Fp8PerGroup>, false, 2, { PACKS / 2 }>;
    /// The same to NVFP4.
    gelu_nvfp4(ActivationParams), packs 8, max_threads [bf16: 1024]
        = packed::<T, Only<Nvfp4>, false, 2, { PACKS / 2 }>;
    /// The same for the clamped SwiGLU.
    clamped_nvfp4(ActivationParams), packs 4, max_threads [bf16: 1024]
        = clamped::<T, Nvfp4, { PACKS / 2 }>;
    /// To any outputs, on aligned rows.
    whole_rows(ActivationParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed::<T, Any, true, 1, PACKS>;
    /// To any outputs, on rows of any length and alignment.
    multi_pass(ActivationParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = activation::multi_pass::<T>;
}
