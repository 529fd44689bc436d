//! The quantizers. Each grid ends with a few CTAs that zero the padding of the scales.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread;

use super::formats::Format;
use crate::batch::Batch;
use crate::element::{DType, Element, Input};
use crate::fused::{
    Dequantize, Elementwise, PackedSchedule, Packing, Producer, RowParams, RowSchedule, Shape,
    Tiles, WithRowCount,
};
use crate::matrix::Matrix;
use crate::quant::{Padding, Quantized, Scaling};

/// The number of packs that a thread of an aligned [`tiles`] kernel takes in one step.
pub const WIDE_PACKS: usize = 2;
/// The number of steps whose loads a thread of a [`tiles`] kernel has in flight at once.
pub const TILE_STEPS: usize = 2;

/// The parameters of every quantizer and norm on one GPU. Kernels with other producers extend them.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct QuantizeParams {
    /// The values.
    pub input: Matrix,
    /// The entries that the input's rows belong to.
    pub batch: Batch,
    /// The tiles of a [`tiles`] kernel. The other kernels have a row group for each row.
    pub tiles: Tiles,
    /// The work of the CTAs that follow those of the tiles or rows.
    pub padding: Padding,
    /// The shape, the epilogue and the outputs.
    pub rows: RowParams,
    /// The scale of the input, if that is FP8.
    pub input_scale: InputScale,
    /// The gaps between the entries. The kernels of this module take none.
    pub gaps: Gaps,
    /// How the rows of a packed kernel share its CTAs.
    pub packing: Packing,
}

impl AsMut<Self> for QuantizeParams {
    #[inline]
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

/// The bytes, modulo 2^64, that each entry of a batch adds to the addresses which the row stride gives. The
/// heads of a token are such an entry, and the rest of its qkv row is the gap.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gaps {
    /// The gap in the input.
    pub input: u64,
    /// The gap in the matrix that receives `y`. It is 0 if there is none.
    pub output: u64,
}

impl Gaps {
    /// Whether all rows of each matrix are equally far apart.
    #[inline]
    pub fn are_zero(&self) -> bool {
        self.input | self.output == 0
    }

    /// Moves both matrices, so that their row strides reach the rows of `entry`. Returns the input.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn apply(&self, entry: u32, input: Matrix, output: &mut Matrix) -> Matrix {
        *output = output.of_entry(entry, self.output);
        input.of_entry(entry, self.input)
    }
}

/// The decode scale of an FP8 input: `numerator`, divided by the multiplier that `scale` stands for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct InputScale {
    /// One `f32`.
    pub scale: DevPtr<u32>,
    /// Whether that is an encode scale or a decode scale. It is never per token.
    pub scaling: Scaling,
    /// 6 if `scale` is the output's global scale, and otherwise 1.
    pub numerator: f32,
}

/// Quantizes a tile in each CTA. `PACKS` is [`WIDE_PACKS`] or 1.
///
/// # Safety
/// The parameters describe live memory of their shape, and the grid has a CTA for each tile and then those
/// of the padding. With [`WIDE_PACKS`], all rows are made of whole, aligned runs of that many packs.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn tiles<T: Input, F: Format, const PACKS: usize>(params: &QuantizeParams) {
    let rows = &params.specialised::<F, false>();
    // SAFETY: both producers read only the input that the parameters describe.
    unsafe {
        if const { matches!(T::DTYPE, DType::E4m3) } {
            let InputScale { scale, scaling, numerator } = params.input_scale;
            let scaling = if scaling == Scaling::PER_TOKEN { Scaling::ONE } else { scaling };
            let input = Quantized { codes: params.input, scale, scaling, ..Zeroable::zeroed() };
            params.run_tile::<T::Value, PACKS>(rows, Dequantize::new(input, numerator))
        } else {
            params.run_tile::<T::Value, PACKS>(rows, params.input)
        }
    }
}

/// Quantizes a row in each CTA. Unless the kernel is `FUSED`, it has no epilogue, no output but the
/// quantized one, no clamp and no row sums.
///
/// # Safety
/// The parameters describe live memory of their shape, the grid has a CTA for each row and then those of
/// the padding, and the launch meets the conditions of the schedule `S`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<T: Element, F: Format, S: RowSchedule, const FUSED: bool>(
    params: &QuantizeParams,
) {
    // SAFETY: the grid has a CTA for each row, and `specialised` makes a row group one CTA.
    unsafe { params.run_row::<T, S>(&params.specialised::<F, FUSED>(), params.input) }
}

/// Runs the epilogue and quantizes a row in each cluster, for calls with too few rows to fill the GPU.
///
/// # Safety
/// The conditions of [`rows`] hold, with a cluster in place of each row's CTA.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn cluster_rows<T: Element, F: Format, S: RowSchedule>(params: &QuantizeParams) {
    let rows = &RowParams { quantized: F::specialise(params.rows.quantized), ..params.rows };
    // SAFETY: the grid has a cluster for each row, and that cluster is the row group.
    unsafe { params.run_row::<T, S>(rows, params.input) }
}

impl QuantizeParams {
    /// The row parameters, with constants for the format and for a row group of one CTA. Unless `FUSED` is
    /// set, everything but the quantizer is turned off.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn specialised<F: Format, const FUSED: bool>(&self) -> RowParams {
        let rest = if FUSED { self.rows } else { RowParams::zeroed() };
        let (clamp, sums) = (rest.quantized.clamp, rest.quantized.sums);
        let quantized = Quantized { clamp, sums, ..F::specialise(self.rows.quantized) };
        RowParams { shape: Shape { log2_group_ctas: 0, ..self.rows.shape }, quantized, ..rest }
    }

    /// Does this CTA's tile, or its share of the padding. `rows` stands for `self.rows`, and may have constants.
    ///
    /// # Safety
    /// The conditions of [`tiles`] hold, and the producer's inputs have the parameters' shape.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn run_tile<T: Element, const PACKS: usize>(
        &self,
        rows: &RowParams,
        producer: impl Producer<T>,
    ) {
        let Self { batch, tiles, padding, .. } = self;
        // SAFETY: the whole CTA takes one branch, and every CTA before the padding's has a tile.
        unsafe {
            if padding.has_this_cta() {
                padding.clear(&self.rows.quantized.grid, batch, DevPtr::NULL);
            } else if PACKS == WIDE_PACKS {
                Elementwise::<WIDE_PACKS, TILE_STEPS, true>::run(rows, batch, tiles, producer);
            } else {
                Elementwise::<1, TILE_STEPS, false>::run(rows, batch, tiles, producer);
            }
        }
    }

    /// Does this CTA's rows, or its share of the padding. It applies the output's gap, but not the input's.
    ///
    /// # Safety
    /// The grid has the CTAs of the packing and then those of the padding. The launch meets the conditions of
    /// the schedule `S`, and the producer's inputs have the shape in `rows`.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn run_packed<T: Element, S: PackedSchedule>(
        &self,
        rows: &RowParams,
        producer: impl Producer<T>,
    ) {
        let quantized = &rows.quantized;
        // SAFETY: the whole CTA takes one branch, and only a quantizer has CTAs for the padding.
        unsafe {
            if (quantized.codes.is_given() | quantized.needs_amax()) && self.padding.has_this_cta()
            {
                self.padding.clear(&quantized.grid, &self.batch, quantized.sums);
            } else {
                S::run::<T>(rows, &self.batch, self.gaps.output, &self.packing, producer);
            }
        }
    }

    /// Does this row group's row, or this CTA's share of the padding.
    ///
    /// # Safety
    /// The conditions of [`rows`] hold for the row groups of `rows`, and the producer's inputs have that shape.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn run_row<T: Element, S: RowSchedule>(
        &self,
        rows: &RowParams,
        producer: impl Producer<T>,
    ) {
        let batch_row = thread::block_idx_x() >> rows.shape.log2_group_ctas;
        let (entry, row) = self.batch.rows.split(batch_row);
        // SAFETY: a whole row group takes one branch, and the row is read only once the previous kernel
        // has finished.
        unsafe {
            if self.padding.has_this_cta() {
                return self.padding.clear(&rows.quantized.grid, &self.batch, rows.quantized.sums);
            }
            follow_predecessor();
            let count = self.batch.count(entry);
            if row < count.rows {
                let producer = WithRowCount { producer, batch: &self.batch, entry, count };
                let rows = &RowParams { quantized: rows.quantized.for_row(batch_row), ..*rows };
                S::run_one::<T>(rows, producer, rows.reducer_for::<S::Steps>());
            }
        }
    }
}
