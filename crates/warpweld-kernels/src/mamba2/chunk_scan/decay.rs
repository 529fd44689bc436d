//! The decay between two tokens of a chunk.

use core::f32::consts::LOG2_E;

use warpweld_simt::math::{approximate_exp2, saturating_fma};

/// The decay between two values of `dA`, capped at 1. Their difference is scaled by a power of two,
/// which is exact, so that a saturating FMA both subtracts and caps.
#[cfg_attr(gpu, inline(always))]
pub(super) fn decay_between(earlier: f32, later: f32) -> f32 {
    const TO_ZERO: f32 = 128.0;
    approximate_exp2(saturating_fma(earlier, 1.0 / TO_ZERO, later / -TO_ZERO) * (-TO_ZERO * LOG2_E))
}
