//! Chooses the most specialised Lamport kernel for a call. No choice changes a bit of the result.

use warpweld_kernels::collective::lamport::{
    AfterMoe, FIXED_REACH, GeneralParams, LamportParams, Phases,
};
use warpweld_kernels::fused::steps::{BiasedLayer, Brief, Gemma, Pointwise, StepSet, WideResidual};
use warpweld_kernels::quant::DecodeFormat;

use super::kernels::{FixedWorld, LamportKernels};
use crate::ops::collective::call::Call;
use crate::ops::collective::kernels::RowKernels;
use crate::ops::collective::launcher::Launcher;

/// The kernels for a call. Those that have every option take more parameters.
pub(in crate::ops::collective) enum Choice {
    Basic(RowKernels<LamportParams>),
    General(RowKernels<GeneralParams>),
}

impl Choice {
    /// The kernels of a one-shot.
    #[inline]
    pub fn one_shot(launcher: &Launcher<'_>, call: &Call) -> Self {
        let (set, steps) = (LamportKernels::of(call.element), call.rows.epilogue.steps());
        let fixed = fixed_world(set, launcher, call);
        if is_basic(call, fixed.all_steps_one_shot.is_some()) {
            let fixed = if call.rows.is_plain() { fixed.plain_one_shot } else { fixed.one_shot };
            return Self::Basic(set.one_shot.preferring(fixed));
        }
        let fixed = match call.experts {
            Some(_) => fixed.moe_one_shot.filter(|_| AfterMoe::serves(steps) && suits_moe(call)),
            None if Gemma::serves(steps) => fixed.gemma_one_shot.or(fixed.all_steps_one_shot),
            None if BiasedLayer::serves(steps) => {
                fixed.layer_norm_one_shot.or(fixed.all_steps_one_shot)
            }
            None => fixed.all_steps_one_shot,
        };
        Self::General(set.general_one_shot.preferring(fixed))
    }

    /// The kernels of these phases of a two-shot.
    #[inline]
    pub fn two_shot(launcher: &Launcher<'_>, call: &Call, phases: Phases) -> Self {
        let (set, steps) = (LamportKernels::of(call.element), call.rows.epilogue.steps());
        let is_whole = phases == Phases::BOTH && call.experts.is_none();
        let fixed = if is_whole { fixed_world(set, launcher, call) } else { FixedWorld::default() };
        if is_basic(call, fixed.all_steps_two_shot.is_some()) {
            let fused = fixed.two_shot.filter(|_| Brief::serves(steps));
            let fixed = if call.rows.is_plain() { fixed.plain_two_shot } else { fused };
            return Self::Basic(set.two_shot.preferring(fixed));
        }
        let special = match steps {
            _ if Gemma::serves(steps) => fixed.gemma_two_shot,
            _ if BiasedLayer::serves(steps) => fixed.layer_norm_two_shot,
            _ if Pointwise::serves(steps) => fixed.pointwise_two_shot,
            _ => fixed.wide_residual_two_shot.filter(|_| WideResidual::serves(steps)),
        };
        Self::General(set.general_two_shot.preferring(special.or(fixed.all_steps_two_shot)))
    }
}

/// The kernels that are compiled for the group's size, if they have the call's format and reach its slots.
#[inline]
fn fixed_world(set: &LamportKernels, launcher: &Launcher<'_>, call: &Call) -> FixedWorld {
    let slots_end = launcher.collectives.layout.areas[0];
    match call.rows.quantized.decode_format() {
        Some(_) if slots_end <= FIXED_REACH => set.for_world(launcher.world() as usize),
        _ => FixedWorld::default(),
    }
}

/// Whether the call takes a basic kernel. Those for one world size lack RMSNorm's bias, and the one that has
/// `every_step` is faster than one for any size.
#[inline]
fn is_basic(call: &Call, every_step: bool) -> bool {
    !call.is_general() && (Brief::serves(call.rows.epilogue.steps()) || !every_step)
}

/// Whether the kernels with the MoE finalize for one world size have the call's format.
fn suits_moe(call: &Call) -> bool {
    let quantized = &call.rows.quantized;
    quantized.restricts_scales == 0
        && !quantized.decode_format().is_some_and(DecodeFormat::has_blocks)
}
