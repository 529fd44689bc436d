//! The Lamport all-reduces, each of which is one kernel.

use crate::collective::lamport::{
    self, ANY_WORLD, AfterMoe, AfterTwoShot, GeneralParams, LamportParams,
};
use crate::fused::steps::{All, BiasedLayer, Early, Gemma, LateInputs};
use crate::fused::{MultiPass, RegisterResident};

kernels! {
    lamport:

    /// The one-shot for 2 ranks. It quantizes only to FP8 with a scale for the tensor or each token.
    one_shot_tp2(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::one_shot::<T, RegisterResident<PACKS>, 2>;
    /// The same for 4 ranks.
    one_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::one_shot::<T, RegisterResident<PACKS>, 4>;
    /// The same for 8 ranks.
    one_shot_tp8(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::one_shot::<T, RegisterResident<PACKS>, 8>;
    /// The one-shot for 2 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp2(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 2>;
    /// The one-shot for 4 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 4>;
    /// The one-shot for 8 ranks, with no epilogue and no quantizer.
    plain_one_shot_tp8(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 8>;
    /// The two-shot for 4 ranks, with no epilogue and no quantizer.
    plain_two_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::plain_two_shot::<T, RegisterResident<PACKS>, 4>;
    /// The two-shot for 8 ranks, with no epilogue and no quantizer.
    plain_two_shot_tp8(LamportParams), packs 1, max_threads [bf16: 768, f16: 768]
        = lamport::plain_two_shot::<T, RegisterResident<PACKS>, 8>;
    /// The one-shot for any number of ranks and any format, on aligned rows.
    one_shot(LamportParams), packs 1, max_threads [bf16: 512, f16: 512, f32: 512]
        = lamport::one_shot::<T, RegisterResident<PACKS>, ANY_WORLD>;
    /// The one-shot on rows of any length and alignment.
    one_shot_multi_pass(LamportParams), max_threads [bf16: 384, f16: 384, f32: 384]
        = lamport::one_shot::<T, MultiPass, ANY_WORLD>;
    /// The two-shot on aligned rows.
    two_shot(LamportParams), packs 1, max_threads [bf16: 640, f16: 640, f32: 640]
        = lamport::two_shot::<T, RegisterResident<PACKS>>;
    /// The two-shot on rows of any length and alignment.
    two_shot_multi_pass(LamportParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = lamport::two_shot::<T, MultiPass>;
    /// The one-shot for 2 ranks, with every step of the epilogue. It has the formats of `one_shot_tp2`.
    all_steps_one_shot_tp2(GeneralParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<All>>, 2>;
    /// The one-shot for 4 ranks, with every step of the epilogue. It has the formats of `one_shot_tp4`.
    all_steps_one_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<All>>, 4>;
    /// The one-shot for 8 ranks, with every step of the epilogue. It has the formats of `one_shot_tp8`.
    all_steps_one_shot_tp8(GeneralParams), packs 1, max_threads [bf16: 1024, f16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, LateInputs<Early<All>>>, 8>;
    /// The two-shot for 4 ranks, with every step of the epilogue. It has the formats of `one_shot_tp4`.
    all_steps_two_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_two_shot::<T, RegisterResident<PACKS, AfterTwoShot>, 4>;
    /// The two-shot for 8 ranks, with every step of the epilogue. It has the formats of `one_shot_tp8`.
    all_steps_two_shot_tp8(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_two_shot::<T, RegisterResident<PACKS, AfterTwoShot>, 8>;
    /// The one-shot for 2 ranks, with Gemma's sandwich norm. It has the formats of `one_shot_tp2`.
    gemma_one_shot_tp2(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<Gemma>>, 2>;
    /// The one-shot for 4 ranks, with Gemma's sandwich norm. It has the formats of `one_shot_tp4`.
    gemma_one_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<Gemma>>, 4>;
    /// The one-shot for 2 ranks, with LayerNorm. It has the formats of `one_shot_tp2`.
    layer_norm_one_shot_tp2(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<BiasedLayer>>, 2>;
    /// The one-shot for 4 ranks, with LayerNorm. It has the formats of `one_shot_tp4`.
    layer_norm_one_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::all_steps_one_shot::<T, RegisterResident<PACKS, Early<BiasedLayer>>, 4>;
    /// The one-shot for 2 ranks, with the MoE finalize and its usual steps. It has the formats of `one_shot_tp2`.
    moe_one_shot_tp2(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, AfterMoe>, 2, true>;
    /// The one-shot for 4 ranks, with the MoE finalize and its usual steps. It has the formats of `one_shot_tp4`.
    moe_one_shot_tp4(GeneralParams), packs 1, max_threads [bf16: 1024]
        = lamport::general_one_shot::<T, RegisterResident<PACKS, AfterMoe>, 4, true>;
    /// The one-shot for 8 ranks, with the MoE finalize and its usual steps. It has the formats of `one_shot_tp8`.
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
