//! The entry functions of the activations. Each grid ends with the CTAs that zero the scales' padding.
//!
//! A `GENERAL` kernel computes every activation. The others take one input with no gaps, and no bias.

use core::marker::PhantomData;

use bytemuck::Zeroable;
use warpweld_simt::global::DevPtr;
use warpweld_simt::thread::{block_dim_x, block_idx_x, thread_idx_x};

use super::arithmetic::Arithmetic;
use super::params::ActivationParams;
use super::producer::{Activate, Clamped, Eager};
use crate::fused::{Elementwise, MultiPass, Packed, Producer, RegisterResident, RowParams, Tiles};
use crate::matrix::PackCoord;
use crate::norm::classes::NoSteps;
use crate::quantizers::QuantizeParams;
use crate::quantizers::formats::{Any, Format};

/// The outputs that a kernel is compiled for.
pub trait Outputs {
    /// The row parameters, with constants for the epilogue and for the outputs that the kernel lacks.
    fn specialise(params: &QuantizeParams) -> RowParams;
}

/// Only the unquantized output.
pub struct Plain;

impl Outputs for Plain {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(params: &QuantizeParams) -> RowParams {
        params.specialised::<Any, true>().as_plain()
    }
}

/// Only a tensor of the format `F`, with no clamp and no row sums.
pub struct Only<F>(PhantomData<F>);

impl<F: Format> Outputs for Only<F> {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(params: &QuantizeParams) -> RowParams {
        params.specialised::<F, false>()
    }
}

impl Outputs for Any {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(params: &QuantizeParams) -> RowParams {
        RowParams { epilogue: Zeroable::zeroed(), ..params.specialised::<Any, true>() }
    }
}

/// Computes a tile in each CTA. `PACKS`, `STEPS` and `WHOLE` are those of [`Elementwise`].
///
/// # Safety
/// The parameters describe live memory of their shape, and the grid has a CTA for each tile and then those
/// of the padding. If `WHOLE` is set, all rows are made of whole, aligned runs of `PACKS` packs. A thread of a
/// kernel with one pack and one step takes only that step.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn tiles<
    T: Arithmetic,
    O: Outputs,
    const GENERAL: bool,
    const PACKS: usize,
    const STEPS: usize,
    const WHOLE: bool,
>(
    params: &ActivationParams,
) {
    let common @ QuantizeParams { batch, tiles, padding, .. } = &params.common;
    let (rows, producer) = (O::specialise(common), Activate::<GENERAL>(params));
    // A constant drops the loop from the kernels for a few rows, whose time follows their instructions.
    let tiles = &Tiles { steps: if PACKS * STEPS == 1 { 1 } else { tiles.steps }, ..*tiles };
    // SAFETY: the whole CTA takes one branch, and every CTA before the padding's has a tile.
    unsafe {
        if rows.quantized.codes.is_given() && padding.has_this_cta() {
            padding.clear(&rows.quantized.grid, batch, DevPtr::NULL);
        } else if const { T::LINES > 1 } {
            // The inputs of two steps would not fit into the registers in `f32`.
            Elementwise::<PACKS, STEPS, WHOLE>::run::<T>(&rows, batch, tiles, Eager(producer));
        } else {
            // Ragged packs leave no registers for loading ahead.
            Elementwise::<PACKS, STEPS, WHOLE, WHOLE>::run::<T>(&rows, batch, tiles, producer);
        }
    }
}

/// Computes the rows that are packed into each CTA. A thread keeps `STEPS` runs of `RUN` packs.
///
/// # Safety
/// The parameters describe live memory of their shape, the grid has the CTAs of the packing and then those
/// of the padding, and the launch meets the conditions of [`Packed`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn packed<
    T: Arithmetic,
    O: Outputs,
    const GENERAL: bool,
    const RUN: usize,
    const STEPS: usize,
>(
    params: &ActivationParams,
) {
    let (rows, producer) = (O::specialise(&params.common), Activate::<GENERAL>(params));
    // SAFETY: the constants in `rows` leave the shape and the operands as they are.
    unsafe { params.common.run_packed::<T, Packed<RUN, STEPS, NoSteps>>(&rows, producer) }
}

/// Like [`packed`], for the clamped SwiGLU to the format `F`, in runs of two packs.
///
/// # Safety
/// The conditions of [`packed`] hold, and the input has no gaps.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn clamped<T: Arithmetic, F: Format, const STEPS: usize>(params: &ActivationParams) {
    let rows = Only::<F>::specialise(&params.common);
    // SAFETY: the constants in `rows` leave the shape and the operands as they are.
    unsafe { params.common.run_packed::<T, Packed<2, STEPS, NoSteps>>(&rows, Clamped(params)) }
}

/// Computes a row in each cluster, whose threads take one pack each.
///
/// # Safety
/// The conditions of [`multi_pass`] hold, with a cluster in place of each row's CTA, and so do those of
/// [`RegisterResident`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn clusters<T: Arithmetic, O: Outputs, const PACKS: usize>(params: &ActivationParams) {
    let (shape, producer) = (params.common.rows.shape, Activate::<true>(params));
    let rows = RowParams { shape, ..O::specialise(&params.common) };
    let (row, cta) = (
        block_idx_x() >> shape.log2_group_ctas,
        block_idx_x() & ((1 << shape.log2_group_ctas) - 1),
    );
    let at = shape.coord(row, cta * block_dim_x() + thread_idx_x(), true);
    // SAFETY: the inputs have every pack of the shape, and the grid has a cluster for each row.
    unsafe {
        Producer::<T>::prefetch(
            &producer,
            PackCoord { exists: at.exists & (row < shape.rows), ..at },
        );
        params.common.run_row::<T, RegisterResident<PACKS>>(&rows, producer);
    }
}

/// Computes a row of any length and alignment in each CTA.
///
/// # Safety
/// The parameters describe live memory of their shape, and the grid has a CTA for each row and then those
/// of the padding.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn multi_pass<T: Arithmetic>(params: &ActivationParams) {
    let rows = <Any as Outputs>::specialise(&params.common);
    // SAFETY: the grid has a CTA for each row, and `specialise` makes a row group one CTA.
    unsafe { params.common.run_row::<T, MultiPass>(&rows, Activate::<true>(params)) }
}
