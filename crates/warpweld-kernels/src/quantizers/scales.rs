//! The kernels that touch only scales.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread;

use crate::batch::Batch;
use crate::quant::{Padding, ScaleGrid, nvfp4_global_scale};

/// The parameters of [`global_scale`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GlobalScaleParams {
    /// An `f32` for the tensor, or for each of its entries.
    pub scales: DevPtr<u32>,
    /// The number of scales. Each has a thread.
    pub count: u32,
    /// 0 before the tensor is measured, and 1 afterwards.
    pub measured: u32,
}

/// Zeroes words for [`Blocking::MEASURE`](crate::quant::Blocking::MEASURE), or turns the measured magnitudes
/// into NVFP4's global scales. The output thus serves as its own scratch memory.
///
/// # Safety
/// `count` scales are readable and writable.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn global_scale(&GlobalScaleParams { scales, count, measured }: &GlobalScaleParams) {
    follow_predecessor();
    if thread::index_1d() < count {
        let scale = scales.at(thread::index_1d());
        // SAFETY: the previous kernel has finished, and only this thread touches the word.
        unsafe {
            let global =
                if measured == 0 { 0.0 } else { nvfp4_global_scale(f32::from_bits(scale.load())) };
            scale.store(global.to_bits());
        }
    }
}

/// The parameters of [`move_scales`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MoveScalesParams {
    /// The scales that are read.
    pub from: ScaleGrid,
    /// The scales that are written.
    pub to: ScaleGrid,
    /// The entries of both grids.
    pub batch: Batch,
    /// The padding of `to`, which also gives the number of columns.
    pub padding: Padding,
    /// The number of quads in all rows. Each thread moves one.
    pub quads: u32,
    /// Unused. It keeps the struct free of padding bytes.
    pub unused: u32,
}

/// Copies scales from one layout to another.
///
/// # Safety
/// Both grids are live and have the parameters' shape, and the CTAs of the padding come last.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn move_scales(params: &MoveScalesParams) {
    let MoveScalesParams { from, to, batch, padding, .. } = params;
    // SAFETY: each quad has one thread, which touches only columns that belong to data.
    unsafe {
        if padding.has_this_cta() {
            return padding.clear(to, batch, DevPtr::NULL);
        }
        follow_predecessor();
        if thread::index_1d() < params.quads {
            let (row, quad) = padding.row_quads.split(thread::index_1d());
            let columns = [0, 1, 2, 3].map(|i| 4 * quad + i);
            let mut scales = [0; 4];
            for i in 0..4 {
                if columns[i] < padding.columns {
                    scales[i] = from.load(from.column(from.row(row), columns[i]));
                }
            }
            for i in 0..4 {
                if columns[i] < padding.columns {
                    to.store(to.column(to.row(row), columns[i]), scales[i]);
                }
            }
        }
    }
}
