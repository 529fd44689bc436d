//! The quantizer for aligned rows that have an odd number of packs, such as shards of 232 or 360 elements.

use warpweld_simt::global::DevPtr;

use super::formats::{Format, Fp8PerGroup, Mxfp4, Mxfp8, Nvfp4};
use super::quantize::QuantizeParams;
use crate::element::Element;
use crate::fused::Elementwise;
use crate::quant::{Blocking, Code};

/// The number of steps that a thread has in flight. It loads as many bytes as in a wide kernel.
const STEPS: usize = 4;

/// Quantizes a tile in each CTA, a pack at a time, to a format whose blocks lie within a row.
///
/// # Safety
/// The conditions of [`tiles`](super::tiles) hold, all packs are whole and aligned, and the format's blocking
/// [spans lanes](Blocking::spans_lanes).
#[cfg_attr(gpu, inline(always))]
pub unsafe fn narrow_tiles<T: Element>(params: &QuantizeParams) {
    let QuantizeParams { rows, padding, batch, .. } = params;
    // SAFETY: the whole grid takes one arm, whose format is that of the output.
    unsafe {
        match (rows.quantized.blocking, rows.quantized.code) {
            _ if padding.has_this_cta() => padding.clear(&rows.quantized.grid, batch, DevPtr::NULL),
            (Blocking::NVFP4, _) => run::<T, Nvfp4>(params),
            (Blocking::MX, Code::E2M1) => run::<T, Mxfp4>(params),
            (Blocking::MX, _) => run::<T, Mxfp8>(params),
            _ => run::<T, Fp8PerGroup>(params),
        }
    }
}

/// # Safety
/// The conditions of [`narrow_tiles`] hold, this CTA has a tile, and the output has the format `F`.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<T: Element, F: Format>(params: &QuantizeParams) {
    let (rows, QuantizeParams { input, batch, tiles, .. }) =
        (params.specialised::<F, false>(), params);
    // SAFETY: the tile exists, and no scale serves all of it.
    unsafe { Elementwise::<1, STEPS, true>::run::<T>(&rows, batch, tiles, *input) }
}
