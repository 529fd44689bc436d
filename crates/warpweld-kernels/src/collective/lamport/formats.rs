//! The quantized formats that a Lamport kernel has.

use bytemuck::Zeroable;

use super::area::ANY_WORLD;
use crate::fused::RowParams;
use crate::quant::{Code, Quantized};

/// Puts constants in place of the formats that a kernel for a fixed number of ranks lacks. It has only FP8, with
/// a scale for the tensor or for each row.
#[cfg_attr(gpu, inline(always))]
pub(super) fn with_formats_for<const WORLD: u32>(mut rows: RowParams) -> RowParams {
    if WORLD != ANY_WORLD {
        let Quantized { codes, scale, scaling, .. } = rows.quantized;
        rows.quantized =
            Quantized { codes, scale, scaling, code: Code::E4M3, ..Zeroable::zeroed() };
    }
    rows
}
