//! The kernels that touch only scales.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread;

use crate::batch::Batch;
use crate::quant::{Code, Padding, ScaleGrid};

/// The parameters of [`global_scale`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GlobalScaleParams {
    /// One `f32`.
    pub scale: DevPtr<u32>,
    /// 0 before the tensor is measured, and 1 afterwards.
    pub measured: u64,
}

/// Zeroes a word for [`Blocking::MEASURE`](crate::quant::Blocking::MEASURE), or turns the measured magnitude
/// into NVFP4's global scale. The output thus serves as its own scratch memory.
///
/// # Safety
/// `scale` is readable and writable.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn global_scale(&GlobalScaleParams { scale, measured }: &GlobalScaleParams) {
    follow_predecessor();
    if thread::index_1d() == 0 {
        // SAFETY: the previous kernel has finished, and only this thread touches the word.
        unsafe {
            let mut global = 0.0;
            if measured != 0 {
                global = Code::E4M3.largest() * Code::E2M1.largest() / f32::from_bits(scale.load());
                global = if global > 0.0 && global.is_finite() { global } else { 1.0 };
            }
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
