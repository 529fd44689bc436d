//! The entry functions of the activations. Each grid ends with the CTAs that zero the scales' padding.
//!
//! A `GENERAL` kernel computes every activation. The others take one input with no gaps, and no bias.

use core::marker::PhantomData;

use bytemuck::Zeroable;
use warpweld_simt::global::DevPtr;

use super::arithmetic::Arithmetic;
use super::params::ActivationParams;
use super::producer::Activate;
use crate::fused::{Elementwise, RowParams, RowSchedule, Tiles};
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
        } else {
            // Ragged packs leave no registers for loading ahead.
            Elementwise::<PACKS, STEPS, WHOLE, WHOLE>::run::<T>(&rows, batch, tiles, producer);
        }
    }
}

/// Computes a row in each row group, for formats that need a row's largest magnitude. A row group is one
/// CTA, unless the kernel is `CLUSTERED`.
///
/// # Safety
/// The parameters describe live memory of their shape, the grid has a row group for each row and then the
/// CTAs of the padding, and the launch meets the conditions of the schedule `S`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<T: Arithmetic, O: Outputs, S: RowSchedule, const CLUSTERED: bool>(
    params: &ActivationParams,
) {
    let mut rows = O::specialise(&params.common);
    if CLUSTERED {
        rows.shape = params.common.rows.shape;
    }
    // SAFETY: the grid has a row group for each row.
    unsafe { params.common.run_row::<T, S>(&rows, Activate::<true>(params)) }
}
