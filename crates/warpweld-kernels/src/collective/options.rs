//! Which options of a fused call each of the all-reduce's kernels has.

use crate::fused::RowParams;
use crate::fused::steps::{Basic, StepSet, Steps};

/// Whether a call needs a kernel that has every option. The others have only the residual and RMSNorm, and
/// compute no global scales.
#[inline]
pub fn needs_every_option(rows: &RowParams) -> bool {
    rows.epilogue.further_steps != Steps::NONE || rows.quantized.computes_global_scales != 0
}

/// Puts constants in place of the quantizer's options that a kernel with the steps `E` lacks.
#[cfg_attr(gpu, inline(always))]
pub(super) fn with_options_of<E: StepSet>(all: &RowParams) -> RowParams {
    let mut rows = RowParams { quantized: all.quantized.for_all_reduce(), ..*all };
    if !Basic::serves(E::POSSIBLE) {
        rows.quantized.computes_global_scales = all.quantized.computes_global_scales;
    }
    rows
}
