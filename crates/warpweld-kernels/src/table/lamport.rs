//! The Lamport all-reduces, each of which is one kernel.

use crate::collective::lamport::{self, ANY_WORLD, AfterMoe, Fixed, GeneralParams, LamportParams};
use crate::fused::steps::{
    All, BiasedLayer, Brief, Early, Gemma, LateInputs, Pointwise, WideResidual,
};
use crate::fused::{MultiPass, RegisterResident};

kernels! {
    lamport:

    /// The one-shot for 2 ranks. Like every `Fixed` kernel, it writes only the formats of `DecodeFormat`.
    one_shot_tp2(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<2, 1, true>::fused::<T, Brief>;
    /// The same for 4 ranks.
    one_shot_tp4(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<4, 1>::fused::<T, Brief>;
    /// The same for 8 ranks.
    one_shot_tp8(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<8, 1>::fused::<T, Brief>;
    /// The two-shot for 4 ranks.
    two_shot_tp4(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<4, 2, true>::fused::<T, Brief>;
    /// The two-shot for 8 ranks.
    two_shot_tp8(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<8, 2, true>::fused::<T, Brief>;
    /// The one-shot for 2 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp2(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<2, 1, true>::plain::<T>;
    /// The one-shot for 4 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp4(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<4, 1, true>::plain::<T>;
    /// The one-shot for 8 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp8(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<8, 1>::plain::<T>;
    /// The two-shot for 4 ranks, with no epilogue and no quantizer.
    plain_two_shot_tp4(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<4, 2, true>::plain::<T>;
    /// The two-shot for 8 ranks, with no epilogue and no quantizer.
    plain_two_shot_tp8(LamportParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<8, 2, true>::plain::<T>;
    /// The one-shot for any number of ranks and any format, on aligned rows.
    one_shot(LamportParams), packs 1, max_threads [bf16: 512, f16: 512, f32: 512]
        = lamport::one_shot::<T, RegisterResident<PACKS>>;
    /// The one-shot on rows of any length and alignment.
    one_shot_multi_pass(LamportParams), max_threads [bf16: 384, f16: 384, f32: 384]
        = lamport::one_shot::<T, MultiPass>;
    /// The two-shot on aligned rows.
    two_shot(LamportParams), packs 1, max_threads [bf16: 640, f16: 640, f32: 640]
        = lamport::two_shot::<T, RegisterResident<PACKS>>;
    /// The two-shot on rows of any length and alignment.
    two_shot_multi_pass(LamportParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = lamport::two_shot::<T, MultiPass>;
    /// The one-shot for 2 ranks, with every step of the epilogue.
    all_steps_one_shot_tp2(GeneralParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<2, 1>::further::<T, Early<All>>;
    /// The one-shot for 4 ranks, with every step of the epilogue.
    all_steps_one_shot_tp4(GeneralParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<4, 1>::further::<T, LateInputs<Early<All>>>;
    /// The one-shot for 8 ranks, with every step of the epilogue.
    all_steps_one_shot_tp8(GeneralParams), max_threads [bf16: 1024, f16: 1024]
        = Fixed::<8, 1>::further::<T, LateInputs<Early<All>>>;
    /// The two-shot for 4 ranks, with every step of the epilogue.
    all_steps_two_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 2>::further::<T, LateInputs<Early<All>>>;
    /// The two-shot for 8 ranks, with every step of the epilogue.
    all_steps_two_shot_tp8(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<8, 2>::further::<T, LateInputs<Early<All>>>;
    /// The one-shot for 2 ranks, with Gemma's sandwich norm.
    gemma_one_shot_tp2(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<2, 1>::further::<T, Early<Gemma>>;
    /// The one-shot for 4 ranks, with Gemma's sandwich norm.
    gemma_one_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 1>::further::<T, Early<Gemma>>;
    /// The one-shot for 2 ranks, with LayerNorm.
    layer_norm_one_shot_tp2(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<2, 1>::further::<T, Early<BiasedLayer>>;
    /// The one-shot for 4 ranks, with LayerNorm.
    layer_norm_one_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 1>::further::<T, Early<BiasedLayer>>;
    /// The two-shot for 4 ranks, with Gemma's sandwich norm.
    gemma_two_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 2, true>::further::<T, LateInputs<Early<Gemma>>>;
    /// The two-shot for 4 ranks, with LayerNorm.
    layer_norm_two_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 2>::further::<T, LateInputs<Early<BiasedLayer>>>;
    /// The two-shot for 4 ranks, with a residual in `f32`.
    wide_residual_two_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 2, true>::further::<T, LateInputs<Early<WideResidual>>>;
    /// The two-shot for 4 ranks, with a bias, a second branch, a scale or a weight bias.
    pointwise_two_shot_tp4(GeneralParams), max_threads [bf16: 1024]
        = Fixed::<4, 2, true>::further::<T, LateInputs<Early<Pointwise>>>;
    /// The one-shot for 2 ranks, with the MoE finalize and its usual steps. It has no format with blocks.
    moe_one_shot_tp2(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, AfterMoe>, 2, true>;
    /// The one-shot for 4 ranks, with the MoE finalize and its usual steps. It has no format with blocks.
    moe_one_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, AfterMoe>, 4, true>;
    /// The one-shot for 8 ranks, with the MoE finalize and its usual steps. It has no format with blocks.
    moe_one_shot_tp8(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, AfterMoe>, 8, true>;
    /// The one-shot with every option, on aligned rows.
    general_one_shot(GeneralParams), packs 1, max_threads [bf16: 512, f16: 512]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, Early<All>>, ANY_WORLD, true>;
    /// The one-shot with every option, on rows of any length and alignment.
    general_one_shot_multi_pass(GeneralParams), max_threads [bf16: 256, f16: 256, f32: 256]
        = lamport::general_one_shot::<T, MultiPass<All>, ANY_WORLD, false>;
    /// The two-shot with every option, on aligned rows.
    general_two_shot(GeneralParams), packs 1, max_threads [bf16: 512, f16: 512]
        = lamport::general_two_shot::<T, RegisterResident<PACKS, Early<All>>, true>;
    /// The two-shot with every option, on rows of any length and alignment.
    general_two_shot_multi_pass(GeneralParams), max_threads [bf16: 384, f16: 384, f32: 384]
        = lamport::general_two_shot::<T, MultiPass<All>, false>;
}
