//! Chooses and loads the kernels of a MoE finalize that has no transport.

use warpweld_kernels::moe::FinalizeParams;
use warpweld_kernels::quant::Blocking;
use warpweld_kernels::table::moe;
use warpweld_simt::entry::{Entry, Kernel};

use super::bad_index::bad_index_record;
use crate::arch::DeviceInfo;
use crate::device::{Device, LaunchConfig};
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::quantize::heuristics::rows::RowKernels;

/// Chooses a kernel and its grid, and completes the parameters with the size of a row group and the padding.
pub(crate) fn choose(
    element: ElementType,
    params: &mut FinalizeParams,
    device: &DeviceInfo,
) -> (&'static Kernel<FinalizeParams>, LaunchConfig) {
    let rows = &params.common.rows;
    // The pass that measures a global scale stores no codes either.
    let is_plain = rows.is_plain() && rows.quantized.blocking != Blocking::MEASURE;
    let resident = Some(if is_plain { &moe::plain } else { &moe::fused });
    let kernels = RowKernels {
        specialized: None,
        clustered: resident,
        resident,
        multi_pass: &moe::multi_pass,
    };
    let (kernel, mut config) = kernels.choose(element.into(), &mut params.common, device);
    if !params.common.rows.reduces() {
        // The CTAs of a row exchange nothing, so they need not wait for room in one GPC.
        config.cluster = 1;
    }
    (kernel, config)
}

/// The kernels that [`choose`] can give for a sum with no epilogue.
pub(crate) fn plain(element: ElementType) -> impl Iterator<Item = &'static Entry> {
    let variants = [&moe::plain, &moe::multi_pass].into_iter();
    variants.filter_map(move |variant| Some(&variant.get(element.into())?.entry))
}

/// Loads the [`plain`] kernels, and allocates the record of a bad index.
pub(crate) fn prepare_plain(device: &Device, element: ElementType) -> Result<()> {
    bad_index_record(device)?;
    plain(element).try_for_each(|entry| device.prepare(entry).map(drop))
}

/// Loads every kernel that [`choose`] can give.
pub(crate) fn prepare(device: &Device, element: ElementType) -> Result<()> {
    prepare_plain(device, element)?;
    moe::fused.get(element.into()).map_or(Ok(()), |kernel| device.prepare(&kernel.entry).map(drop))
}
