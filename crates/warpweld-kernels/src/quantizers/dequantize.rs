//! The dequantizer.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use super::formats::{Any, Format, Mxfp4, Nvfp4};
use super::quantize::TILE_STEPS;
use crate::batch::Batch;
use crate::element::Element;
use crate::fused::{Dequantize, Elementwise, RowParams, Shape, Tiles};
use crate::matrix::Matrix;
use crate::quant::{Blocking, Code, Quantized};

/// The number of steps that a thread has in flight for aligned packs, whose loads are small.
const ALIGNED_STEPS: usize = 4;

/// The parameters of [`dequantize`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DequantizeParams {
    /// The codes and their scales.
    pub input: Quantized,
    /// The matrix that receives the values.
    pub output: Matrix,
    /// The shape of the input and of the output.
    pub shape: Shape,
    /// The entries that the rows belong to.
    pub batch: Batch,
    /// The tiles, of which each CTA takes one.
    pub tiles: Tiles,
}

/// Decodes any format that has at most one global scale.
///
/// # Safety
/// The parameters describe live memory of their shape, and the grid has a CTA for each tile.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn dequantize<T: Element>(params: &DequantizeParams) {
    let DequantizeParams { input, shape, .. } = params;
    // `f32` has twice the bytes to store, which hides the extra instructions of the general code.
    let fast = T::LINES == 1 && shape.whole_packs == shape.packs;
    // SAFETY: each arm's format is that of the input, and only whole, aligned packs are `fast`.
    unsafe {
        match (input.code, input.blocking) {
            (Code::E2M1, Blocking::NVFP4) if fast => params.run::<T, Nvfp4, ALIGNED_STEPS, true>(),
            (Code::E2M1, Blocking::MX) if fast => params.run::<T, Mxfp4, ALIGNED_STEPS, true>(),
            _ if fast => params.run::<T, Any, ALIGNED_STEPS, true>(),
            _ => params.run::<T, Any, TILE_STEPS, false>(),
        }
    }
}

/// Decodes NVFP4 that has a global scale for each entry or row.
///
/// # Safety
/// The conditions of [`dequantize`] hold, and the input is NVFP4.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn dequantize_scaled_rows<T: Element>(params: &DequantizeParams) {
    let DequantizeParams { input, shape, batch, tiles, .. } = params;
    let params = DequantizeParams { input: input.for_row(tiles.row(shape, batch)), ..*params };
    // SAFETY: a thread stays in its row, and the first arm has only whole, aligned packs.
    unsafe {
        if T::LINES == 1 && shape.whole_packs == shape.packs {
            params.run::<T, Nvfp4, ALIGNED_STEPS, true>();
        } else {
            params.run::<T, Nvfp4, TILE_STEPS, false>();
        }
    }
}

impl DequantizeParams {
    /// # Safety
    /// The conditions of [`dequantize`] hold, and the input has the format `F`. If `WHOLE` is set, all packs
    /// are whole and aligned.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, F: Format, const STEPS: usize, const WHOLE: bool>(&self) {
        let rows = RowParams { shape: self.shape, output: self.output, ..Zeroable::zeroed() };
        let input = Quantized { clamp: DevPtr::NULL, ..F::specialise(self.input) };
        let producer = Dequantize::new(input, 1.0);
        // SAFETY: this CTA has a tile, and the sink needs no shared memory because it does not quantize.
        unsafe {
            Elementwise::<1, STEPS, WHOLE>::run::<T>(&rows, &self.batch, &self.tiles, producer)
        }
    }
}
