//! The kernels that quantize, dequantize and move scales on one GPU.
//!
//! # Safety
//! For each, the parameters describe live memory of their shape, and the launch suits the walk.
#![allow(clippy::missing_safety_doc)]

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread;

use super::source::{Counted, Decoded};
use super::{Blocking, Code, Padding, Quantized, ScaleGrid, Scaling};
use crate::batch::Batch;
use crate::element::{DType, Element, Input};
use crate::matrix::Matrix;
use crate::row::{Elementwise, Reducer, RowParams, RowSchedule, Shape, Source, Tiles};

/// Packs that a thread of an aligned tile kernel takes in one step.
pub const WIDE_PACKS: usize = 2;
/// Steps whose loads a thread of a tile kernel has in flight at once.
pub const TILE_STEPS: usize = 2;
/// The same when decoding aligned packs, whose loads are small.
const DECODING_STEPS: usize = 4;
/// Packs that a thread of an aligned row kernel keeps in registers.
pub const ROW_PACKS: usize = 4;

/// The only argument of every quantizer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct QuantizeParams {
    /// The values.
    pub input: Matrix,
    /// Its entries.
    pub batch: Batch,
    /// For a tile kernel. A row kernel has a team for each row.
    pub tiles: Tiles,
    /// The blocks after those.
    pub padding: Padding,
    /// What becomes of the values.
    pub rows: RowParams,
    /// For an FP8 input.
    pub input_scale: InputScale,
}

/// The decode scale of an FP8 input: `numerator` over the multiplier that `scale` stands for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct InputScale {
    /// See [`Scaling`].
    pub scale: DevPtr<u32>,
    /// Not per token.
    pub scaling: Scaling,
    /// 6 if `scale` is the output's global scale, else 1.
    pub numerator: f32,
}

/// The format that a kernel is compiled for.
pub trait Preset {
    /// Replaces run-time values by constants.
    fn pin(quantized: Quantized) -> Quantized;
}

/// Any format.
pub struct Any;

impl Preset for Any {
    #[cfg_attr(gpu, inline(always))]
    fn pin(quantized: Quantized) -> Quantized {
        quantized
    }
}

macro_rules! presets {
    ($($name:ident: $code:ident, $blocking:ident $(, $($field:ident).+ = $value:expr)*;)*) => {$(
        #[doc = concat!("`", stringify!($code), "` codes, and `", stringify!($blocking), "` blocks.")]
        pub struct $name;

        impl Preset for $name {
            #[cfg_attr(gpu, inline(always))]
            fn pin(mut quantized: Quantized) -> Quantized {
                (quantized.code, quantized.blocking) = (Code::$code, Blocking::$blocking);
                // A static format always has a scale, and the tests for other modes then fall away.
                if quantized.blocking == Blocking::NONE && quantized.scaling != Scaling::DECODE {
                    quantized.scaling = Scaling::ENCODE;
                }
                $(quantized.$($field).+ = $value;)*
                quantized
            }
        }
    )*};
}

presets! {
    Int8: INT8, NONE;
    Fp8: E4M3, NONE;
    Int8Token: INT8, NONE, scaling = Scaling::PER_TOKEN;
    Fp8Token: E4M3, NONE, scaling = Scaling::PER_TOKEN;
    Fp8Group: E4M3, GROUP, scaling = Scaling::ONE;
    Fp8Square: E4M3, SQUARE, scaling = Scaling::ONE;
    Nvfp4: E2M1, NVFP4, grid.column_bytes = 1;
    Mxfp4: E2M1, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Mxfp8: E4M3, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Measure: E4M3, MEASURE, scaling = Scaling::ONE, codes.base = DevPtr::NULL;
}

impl QuantizeParams {
    /// A team is one block. Without `FUSED` there is no epilogue, plain output, clamp or sum.
    #[cfg_attr(gpu, inline(always))]
    fn pinned_rows<P: Preset, const FUSED: bool>(&self) -> RowParams {
        let rest = if FUSED { self.rows } else { RowParams::zeroed() };
        let (clamp, sums) = (rest.quantized.clamp, rest.quantized.sums);
        let quantized = Quantized { clamp, sums, ..P::pin(self.rows.quantized) };
        RowParams { shape: Shape { log2_group_ctas: 0, ..self.rows.shape }, quantized, ..rest }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_tile<T: Element, P: Preset, const PACKS: usize>(&self, source: impl Source<T>) {
        let rows = self.pinned_rows::<P, false>();
        // SAFETY: the caller's duty.
        unsafe {
            if self.padding.is_mine() {
                self.padding.clear(&self.rows.quantized.grid, &self.batch, DevPtr::NULL);
            } else if PACKS == WIDE_PACKS {
                Elementwise::<WIDE_PACKS, TILE_STEPS, true>::run(
                    &rows,
                    &self.batch,
                    &self.tiles,
                    source,
                );
            } else {
                Elementwise::<1, TILE_STEPS, false>::run(&rows, &self.batch, &self.tiles, source);
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_row<T: Element, W: RowSchedule>(&self, rows: &RowParams) {
        let (entry, row) =
            self.batch.rows.split(thread::block_idx_x() >> rows.shape.log2_group_ctas);
        // SAFETY: the caller's duty. A whole team takes one branch.
        unsafe {
            if self.padding.is_mine() {
                return self.padding.clear(&rows.quantized.grid, &self.batch, rows.quantized.sums);
            }
            follow_predecessor();
            let count = self.batch.count(entry);
            if row < count.rows {
                let source = Counted { input: self.input, batch: &self.batch, entry, count };
                W::run_one::<T, _>(rows, source, Reducer::new(rows));
            }
        }
    }
}

/// Quantizes by tiles. With [`WIDE_PACKS`] everything is aligned to that many; otherwise `PACKS` is 1.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn tiles<T: Input, P: Preset, const PACKS: usize>(params: &QuantizeParams) {
    // SAFETY: the caller's duty.
    unsafe {
        if const { matches!(T::DTYPE, DType::E4m3) } {
            let InputScale { scale, scaling, numerator } = params.input_scale;
            let scaling = if scaling == Scaling::PER_TOKEN { Scaling::ONE } else { scaling };
            let input = Quantized { codes: params.input, scale, scaling, ..Zeroable::zeroed() };
            params.run_tile::<T::Value, P, PACKS>(Decoded::new(input, numerator))
        } else {
            params.run_tile::<T::Value, P, PACKS>(params.input)
        }
    }
}

/// Quantizes a row in each block, if `FUSED` after the epilogue.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<T: Element, P: Preset, W: RowSchedule, const FUSED: bool>(
    params: &QuantizeParams,
) {
    // SAFETY: the caller's duty.
    unsafe { params.run_row::<T, W>(&params.pinned_rows::<P, FUSED>()) }
}

/// Fused [`rows`] for so few of them that each gets a cluster, with a thread for each pack.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn cluster_rows<T: Element, W: RowSchedule>(params: &QuantizeParams) {
    // SAFETY: the caller's duty.
    unsafe { params.run_row::<T, W>(&params.rows) }
}

/// Of [`global_scale`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GlobalScaleParams {
    /// One `f32`.
    pub scale: DevPtr<u32>,
    /// 0 before the tensor is measured, and 1 after.
    pub measured: u64,
}

/// Zeroes a word for [`Blocking::MEASURE`], or turns its result into NVFP4's global scale. So the
/// output is its own scratch.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn global_scale(&GlobalScaleParams { scale, measured }: &GlobalScaleParams) {
    follow_predecessor();
    if thread::index_1d() == 0 {
        // SAFETY: the caller's duty.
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

/// Of [`dequantize`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DequantizeParams {
    /// The codes and their scales.
    pub input: Quantized,
    /// Receives the values.
    pub output: Matrix,
    /// Of both.
    pub shape: Shape,
    /// Their entries.
    pub batch: Batch,
    /// One for each block.
    pub tiles: Tiles,
}

/// Decodes any format.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn dequantize<T: Element>(params: &DequantizeParams) {
    let DequantizeParams { input, shape, .. } = params;
    // With twice the bytes to store, `f32` leaves the general code time enough.
    let fast = T::LINES == 1 && shape.whole_packs == shape.packs;
    // SAFETY: the caller's duty.
    unsafe {
        match (input.code, input.blocking) {
            (Code::E2M1, Blocking::NVFP4) if fast => params.run::<T, Nvfp4, DECODING_STEPS, true>(),
            (Code::E2M1, Blocking::MX) if fast => params.run::<T, Mxfp4, DECODING_STEPS, true>(),
            _ if fast => params.run::<T, Any, DECODING_STEPS, true>(),
            _ => params.run::<T, Any, TILE_STEPS, false>(),
        }
    }
}

impl DequantizeParams {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, P: Preset, const STEPS: usize, const WHOLE: bool>(&self) {
        let rows = RowParams { shape: self.shape, plain: self.output, ..Zeroable::zeroed() };
        let source = Decoded::new(Quantized { clamp: DevPtr::NULL, ..P::pin(self.input) }, 1.0);
        // SAFETY: the caller's duty.
        unsafe { Elementwise::<1, STEPS, WHOLE>::run::<T>(&rows, &self.batch, &self.tiles, source) }
    }
}

/// Of [`move_scales`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct MoveScalesParams {
    /// Read.
    pub from: ScaleGrid,
    /// Written.
    pub to: ScaleGrid,
    /// The entries of both.
    pub batch: Batch,
    /// Of `to`, and its columns.
    pub padding: Padding,
    /// Quads in all rows: one for each thread.
    pub quads: u32,
    /// Fills the struct.
    pub unused: u32,
}

/// Copies scales from one layout to another.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn move_scales(params: &MoveScalesParams) {
    let MoveScalesParams { from, to, batch, padding, .. } = params;
    // SAFETY: the caller's duty.
    unsafe {
        if padding.is_mine() {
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
