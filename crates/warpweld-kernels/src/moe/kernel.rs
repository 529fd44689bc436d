//! The MoE finalize with no transport: alone, or as the kernel that stages the input of an all-reduce.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::grid::follow_predecessor;

use super::experts::Experts;
use super::producer::Finalize;
use crate::collective::OwnArea;
use crate::element::Element;
use crate::fused::{Local, RowParams, RowSchedule};
use crate::matrix::Matrix;
use crate::quant::Padding;

/// The parameters of [`finalize`] and [`plain_finalize`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FinalizeParams {
    /// The routed experts.
    pub experts: Experts,
    /// The shared expert's output, if it is given.
    pub shared: Matrix,
    /// If this is given, it takes the place of the output's first element.
    pub area: OwnArea,
    /// The shape, the epilogue and the outputs. There is at least one row.
    pub rows: RowParams,
    /// The scales to zero.
    pub padding: Padding,
}

/// Sums each token's experts, and takes the sums through the epilogue to the sink.
///
/// # Safety
/// The parameters describe live memory of their shape, and the launch meets the conditions of the schedule
/// `S`. `BY_WARPS` needs a register-resident schedule.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finalize<T: Element, S: RowSchedule, const BY_WARPS: bool>(params: &FinalizeParams) {
    // SAFETY: the whole grid is here, and `run` has waited for the previous kernel.
    unsafe {
        params.run::<T, S, BY_WARPS>(params.rows);
        params.padding.clear_with_whole_grid(&params.rows.quantized.grid);
    }
}

/// [`finalize`] with no epilogue and no quantizer.
///
/// # Safety
/// The conditions of [`finalize`] hold, and `S` is a register-resident schedule.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn plain_finalize<T: Element, S: RowSchedule>(params: &FinalizeParams) {
    // SAFETY: the output is the parameters' own.
    unsafe { params.run::<T, S, true>(params.rows.as_plain()) }
}

impl FinalizeParams {
    /// # Safety
    /// The conditions of [`finalize`] hold, and `rows` has only the parameters' outputs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, S: RowSchedule, const BY_WARPS: bool>(&self, mut rows: RowParams) {
        let (experts, shared, shape) = (&self.experts, self.shared, &self.rows.shape);
        // SAFETY: the whole grid is here, and reads nothing before the previous kernel has finished. A
        // register-resident schedule calls the producer with whole warps, each in one row.
        unsafe {
            let reducer = rows.reducer_for::<S::Steps>();
            follow_predecessor();
            if self.area.is_given() {
                rows.output.base = self.area.open();
            }
            S::run::<T, _>(&rows, Finalize::<BY_WARPS> { experts, shared, shape }, Local, reducer);
        }
    }
}
