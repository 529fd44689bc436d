//! The kernels that give a row a CTA or a cluster, and have every format as a run-time option.

use warpweld_simt::thread;

use crate::element::Element;
use crate::fused::{RowParams, RowSchedule};
use crate::quantizers::QuantizeParams;
use crate::quantizers::formats::Any;

/// Does a row in each CTA.
///
/// # Safety
/// The conditions of [`quantizers::rows`](crate::quantizers::rows) hold, with the gaps.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn rows<T: Element, S: RowSchedule>(params: &QuantizeParams) {
    // SAFETY: the grid has a CTA for each row, and `specialised` makes a row group one CTA.
    unsafe { run::<T, S>(params, params.specialised::<Any, true>()) }
}

/// Does a row in each cluster, for calls with too few rows to fill the GPU.
///
/// # Safety
/// The conditions of [`rows`] hold, with a cluster in place of each row's CTA.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn cluster_rows<T: Element, S: RowSchedule>(params: &QuantizeParams) {
    // SAFETY: the grid has a cluster for each row, and that cluster is the row group.
    unsafe { run::<T, S>(params, params.rows) }
}

/// Does this row group's row, or this CTA's share of the padding.
///
/// # Safety
/// The conditions of [`rows`] hold for the row groups of `rows`.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<T: Element, S: RowSchedule>(params: &QuantizeParams, mut rows: RowParams) {
    let (entry, _) = params.batch.rows.split(thread::block_idx_x() >> rows.shape.log2_group_ctas);
    let input = params.gaps.apply(entry, params.input, &mut rows.output);
    // SAFETY: a row group touches only its own row, which lies in that entry.
    unsafe { params.run_row::<T, S>(&rows, input) }
}
