//! The MoE finalize with no transport: alone, or as the kernel that stages the input of an all-reduce.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::wait_for_predecessor;

use super::experts::Experts;
use super::producer::Finalize;
use crate::collective::OwnArea;
use crate::element::Element;
use crate::fused::{RowParams, RowSchedule};
use crate::quantizers::QuantizeParams;

/// The parameters of [`finalize`] and [`plain_finalize`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct FinalizeParams {
    /// The routed experts.
    pub experts: Experts,
    /// If this is given, it takes the place of the output's first element.
    pub area: OwnArea,
    /// The shape, the epilogue and the outputs. The input is the shared expert's output, if that is given.
    /// There are no row counts.
    pub common: QuantizeParams,
}

impl AsMut<QuantizeParams> for FinalizeParams {
    fn as_mut(&mut self) -> &mut QuantizeParams {
        &mut self.common
    }
}

/// Sums a token's experts in each row group, and takes the sums through the epilogue to the sink.
///
/// # Safety
/// The parameters describe live memory of their shape, the grid has a row group for each row and then the CTAs
/// of the padding, and the launch meets the conditions of the schedule `S`. `BY_WARPS` needs a
/// register-resident schedule.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn finalize<T: Element, S: RowSchedule, const BY_WARPS: bool>(params: &FinalizeParams) {
    // SAFETY: the outputs are the parameters' own.
    unsafe { params.run::<T, S, BY_WARPS>(params.common.rows) }
}

/// [`finalize`] with no epilogue and no quantizer.
///
/// # Safety
/// The conditions of [`finalize`] hold, and `S` is a register-resident schedule.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn plain_finalize<T: Element, S: RowSchedule>(params: &FinalizeParams) {
    // SAFETY: the output is the parameters' own.
    unsafe { params.run::<T, S, true>(params.common.rows.as_plain()) }
}

impl FinalizeParams {
    /// # Safety
    /// The conditions of [`finalize`] hold, and `rows` has only the parameters' outputs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, S: RowSchedule, const BY_WARPS: bool>(&self, mut rows: RowParams) {
        let mut common = self.common;
        (common.batch.counts, common.gaps) = (DevPtr::NULL, Zeroable::zeroed());
        let (experts, shared, shape) = (&self.experts, common.input, &common.rows.shape);
        // SAFETY: the area is opened by the whole CTA, once the previous kernel has finished. A
        // register-resident schedule calls the producer with whole warps, each in one row.
        unsafe {
            if self.area.is_given() {
                wait_for_predecessor();
                rows.output.base = self.area.open();
            }
            common.run_row::<T, S>(&rows, Finalize::<BY_WARPS> { experts, shared, shape });
        }
    }
}
