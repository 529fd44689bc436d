//! The kernels that pack rows into CTAs.

use bytemuck::Zeroable;

use crate::element::Element;
use crate::fused::steps::{StepSet, Steps};
use crate::fused::{Packed, Producer, RowParams};
use crate::matrix::{Matrix, PackCoord};
use crate::quant::Quantized;
use crate::quantizers::QuantizeParams;
use crate::quantizers::formats::Format;

/// The format of a kernel that has no quantizer.
pub struct Unquantized;

impl Format for Unquantized {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(_: Quantized) -> Quantized {
        Quantized::zeroed()
    }
}

/// Does this CTA's rows with the steps `E` and the format `F`, which has no clamp and no row sums.
///
/// # Safety
/// The conditions of [`any_packed`] hold for [`Packed<RUN, STEPS, E>`](Packed).
#[cfg_attr(gpu, inline(always))]
pub unsafe fn packed<T: Element, E: StepSet, F: Format, const RUN: usize, const STEPS: usize>(
    params: &QuantizeParams,
) {
    let mut rows = params.specialised::<F, true>().without_clamp_or_sums();
    let epilogue = &mut rows.epilogue;
    if E::POSSIBLE.without(E::CERTAIN).contains(Steps::WEIGHT_BIAS) {
        // Adding -0 changes no bit, and takes fewer instructions than choosing between two results.
        if !epilogue.further_steps.contains(Steps::WEIGHT_BIAS) {
            epilogue.weight_bias = -0.0;
        }
        epilogue.further_steps = epilogue.further_steps.with(Steps::WEIGHT_BIAS);
    }
    // SAFETY: the constants in `rows` leave the shape and the operands as they are.
    unsafe { run::<T, E, RUN, STEPS>(params, rows) }
}

/// Like [`packed`], for a call that stores `y` only quantized.
///
/// # Safety
/// The conditions of [`packed`] hold.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn packed_codes<
    T: Element,
    E: StepSet,
    F: Format,
    const RUN: usize,
    const STEPS: usize,
>(
    params: &QuantizeParams,
) {
    let rows = RowParams { output: Zeroable::zeroed(), ..params.rows };
    // SAFETY: leaving out an output changes no other operand.
    unsafe { packed::<T, E, F, RUN, STEPS>(&QuantizeParams { rows, ..*params }) }
}

/// Does this CTA's rows with the steps `E` and any format.
///
/// # Safety
/// The parameters describe live memory of their shape, with the gaps. The grid has the CTAs of the packing
/// and then those of the padding, and the launch meets the conditions of [`Packed<1, STEPS, E>`](Packed).
#[cfg_attr(gpu, inline(always))]
pub unsafe fn any_packed<T: Element, E: StepSet, const STEPS: usize>(params: &QuantizeParams) {
    // SAFETY: these are the parameters' own rows.
    unsafe { run::<T, E, 1, STEPS>(params, params.rows) }
}

/// Does this CTA's rows, or its share of the padding.
///
/// # Safety
/// The conditions of [`packed`] hold, and `rows` stands for `params.rows`.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<T: Element, E: StepSet, const RUN: usize, const STEPS: usize>(
    params: &QuantizeParams,
    mut rows: RowParams,
) {
    (rows.epilogue.gamma.row_bytes, rows.epilogue.beta.row_bytes) = (0, 0);
    // SAFETY: the constants in `rows` leave the shape and the operands as they are.
    unsafe { params.run_packed::<T, Packed<RUN, STEPS, E>>(&rows, WithGaps(params)) }
}

/// Produces the input, whose entries may have gaps between them, and prefetches it when a schedule asks.
struct WithGaps<'a>(&'a QuantizeParams);

impl WithGaps<'_> {
    /// The matrix whose row stride reaches the pack `at`.
    #[cfg_attr(gpu, inline(always))]
    fn matrix(&self, at: PackCoord) -> Matrix {
        let QuantizeParams { input, batch, gaps, .. } = self.0;
        input.of_entry(batch.rows.split(at.row).0, gaps.input)
    }
}

impl<T: Element> Producer<T> for WithGaps<'_> {
    type Loaded = T::Pack;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn prefetch(&self, at: PackCoord) {
        // SAFETY: the matrix has the pack if that exists.
        unsafe { self.matrix(at).address::<T>(at).cast::<u16>().prefetch_if(at.exists) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the matrix is the only input, so it has this pack.
        unsafe { self.matrix(at).load::<T>(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [T::Pack; N]) -> [T::Pack; N] {
        loaded
    }
}
