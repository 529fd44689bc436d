//! The norms on one GPU. The last two numbers of a `packed` kernel are its run and its steps.
//!
//! A kernel for one format needs aligned rows. `f32` has only the kernels for any call.

use crate::fused::steps::{All, Early};
use crate::fused::{MultiPass, RegisterResident};
use crate::norm::classes::{BareRms, Layer, NoSteps, PlainLayer, PlainRms, Rms, Sandwich};
use crate::norm::{Unquantized, any_packed, cluster_rows, packed, packed_codes, rows};
use crate::quantizers::QuantizeParams;
use crate::quantizers::formats::{Fp8, Fp8PerGroup, Fp8PerToken, Nvfp4, Nvfp4PerToken};

kernels! {
    norm:

    /// RMSNorm.
    rms(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed::<T, Rms, Unquantized, 1, PACKS>;
    /// RMSNorm on rows of up to 64 elements.
    rms_narrow(QuantizeParams), packs 2, max_threads [bf16: 1536, f16: 1536]
        = packed::<T, Rms, Unquantized, 1, PACKS>;
    /// RMSNorm, and FP8 with a scale for the tensor.
    rms_fp8(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed::<T, Rms, Fp8, 2, { PACKS / 2 }>;
    /// RMSNorm, and FP8 with a scale for each token.
    rms_fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Rms, Fp8PerToken, 2, { PACKS / 2 }>;
    /// RMSNorm, and FP8 with a scale for each 1 x 128 group.
    rms_fp8_per_group(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed::<T, Rms, Fp8PerGroup, 2, { PACKS / 2 }>;
    /// RMSNorm, and NVFP4.
    rms_nvfp4(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed::<T, Rms, Nvfp4, 2, { PACKS / 2 }>;
    /// The same with a global scale that is computed for each token.
    rms_nvfp4_per_token(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Rms, Nvfp4PerToken, 2, { PACKS / 2 }>;
    /// RMSNorm with no residual, on rows so long that an SM would hold only a few CTAs of `rms`.
    long_rms(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed::<T, PlainRms, Unquantized, 1, PACKS>;
    /// RMSNorm with no residual, to FP8 for each token alone, in fewer instructions for each element.
    long_rms_fp8_per_token(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, PlainRms, Fp8PerToken, 2, { PACKS / 2 }>;
    /// The same with a scale for each 1 x 128 group.
    long_rms_fp8_per_group(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, PlainRms, Fp8PerGroup, 2, { PACKS / 2 }>;
    /// RMSNorm with no residual and no weight bias, to NVFP4 alone, in the fewest instructions for each element.
    bare_rms_nvfp4(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, BareRms<false>, Nvfp4, 2, { PACKS / 2 }>;
    /// The same with a weight bias.
    biased_rms_nvfp4(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, BareRms<true>, Nvfp4, 2, { PACKS / 2 }>;
    /// Both norms of a sandwich.
    sandwich(QuantizeParams), packs 4, max_threads [bf16: 640, f16: 640]
        = packed::<T, Sandwich, Unquantized, 1, PACKS>;
    /// Both norms of a sandwich, and FP8 with a scale for each token.
    sandwich_fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 640, f16: 640]
        = packed::<T, Sandwich, Fp8PerToken, 2, { PACKS / 2 }>;
    /// Both norms of a sandwich, and FP8 with a scale for each 1 x 128 group.
    sandwich_fp8_per_group(QuantizeParams), packs 4, max_threads [bf16: 640, f16: 640]
        = packed::<T, Sandwich, Fp8PerGroup, 2, { PACKS / 2 }>;
    /// Both norms of a sandwich, and NVFP4.
    sandwich_nvfp4(QuantizeParams), packs 4, max_threads [bf16: 640, f16: 640]
        = packed::<T, Sandwich, Nvfp4, 2, { PACKS / 2 }>;
    /// LayerNorm.
    layer(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Layer, Unquantized, 1, PACKS>;
    /// LayerNorm, and FP8 with a scale for each token.
    layer_fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Layer, Fp8PerToken, 2, { PACKS / 2 }>;
    /// LayerNorm, and FP8 with a scale for each 1 x 128 group.
    layer_fp8_per_group(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Layer, Fp8PerGroup, 2, { PACKS / 2 }>;
    /// LayerNorm, and NVFP4.
    layer_nvfp4(QuantizeParams), packs 4, max_threads [bf16: 896, f16: 896]
        = packed::<T, Layer, Nvfp4, 2, { PACKS / 2 }>;
    /// LayerNorm with no residual, to FP8 for each token alone, in fewer instructions for each element.
    long_layer_fp8_per_token(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, PlainLayer, Fp8PerToken, 2, { PACKS / 2 }>;
    /// The same with a scale for each 1 x 128 group.
    long_layer_fp8_per_group(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, PlainLayer, Fp8PerGroup, 2, { PACKS / 2 }>;
    /// The same to NVFP4.
    long_layer_nvfp4(QuantizeParams), packs 8, max_threads [bf16: 896, f16: 896]
        = packed_codes::<T, PlainLayer, Nvfp4, 2, { PACKS / 2 }>;
    /// No step, and FP8 with a scale for each token, on rows that are too short for a CTA each.
    fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 1536, f16: 1536]
        = packed_codes::<T, NoSteps, Fp8PerToken, 2, { PACKS / 2 }>;
    /// No step, and NVFP4 with a global scale that is computed for each token.
    nvfp4_per_token(QuantizeParams), packs 4, max_threads [bf16: 1024, f16: 1024]
        = packed_codes::<T, NoSteps, Nvfp4PerToken, 2, { PACKS / 2 }>;
    /// Any steps and any format, on aligned rows.
    any(QuantizeParams), packs 4, max_threads [bf16: 512, f16: 512, f32: 384]
        = any_packed::<T, All, PACKS>;
    /// Any steps and any format, with a cluster for each of a few aligned rows.
    any_cluster(QuantizeParams), packs 1, max_threads [bf16: 512, f16: 512]
        = cluster_rows::<T, RegisterResident<PACKS, Early<All>>>;
    /// Any steps and any format, on rows of any length and alignment.
    any_multi_pass(QuantizeParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = rows::<T, MultiPass<All>>;
}
