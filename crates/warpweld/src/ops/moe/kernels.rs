//! Chooses and loads the kernels of a MoE finalize that has no transport.

use warpweld_kernels::fused::Shape;
use warpweld_kernels::moe::FinalizeParams;
use warpweld_kernels::quant::Blocking;
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::table::moe;
use warpweld_simt::entry::{Entry, Kernel};
use warpweld_simt::warp::WARP_SIZE;

use super::bad_index::bad_index_record;
use crate::arch::DeviceInfo;
use crate::device::{Device, LaunchConfig};
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::quantize::heuristics::grid::{append_padding, grid};
use crate::ops::quantize::heuristics::rows::RowKernels;

/// The most threads in a CTA that has no cluster. An SM holds several, so some load rows while others wait
/// for their indices.
const CTA_THREADS: u32 = 256;

/// Chooses a kernel and its grid, and completes the parameters with the size of a row group and the padding.
pub(crate) fn choose(
    element: ElementType,
    params: &mut FinalizeParams,
    device: &DeviceInfo,
) -> (&'static Kernel<FinalizeParams>, LaunchConfig) {
    let rows = &params.common.rows;
    // The pass that measures a global scale stores no codes either.
    let is_plain = rows.is_plain() && rows.quantized.blocking != Blocking::MEASURE;
    let variant = if is_plain { &moe::plain } else { &moe::fused };
    let Shape { packs, whole_packs, .. } = rows.shape;
    match variant.get(element.into()) {
        Some(kernel) if whole_packs == packs && !rows.reduces() => {
            (kernel, without_clusters(&mut params.common, device))
        }
        _ => {
            let (resident, multi_pass) = (Some(variant), &moe::multi_pass);
            let kernels =
                RowKernels { specialized: None, clustered: resident, resident, multi_pass };
            kernels.choose(element.into(), &mut params.common, device)
        }
    }
}

/// The grid for rows whose CTAs exchange nothing, so that a row of any length can have a thread for each pack.
fn without_clusters(params: &mut QuantizeParams, device: &DeviceInfo) -> LaunchConfig {
    let Shape { rows, packs, .. } = params.rows.shape;
    let ctas_of = |threads: u32| packs.div_ceil(threads).next_power_of_two();
    let has_idle_sms = rows.saturating_mul(ctas_of(CTA_THREADS)) < device.multiprocessors;
    let ctas = ctas_of(if has_idle_sms { CTA_THREADS / 2 } else { CTA_THREADS });
    params.rows.shape.log2_group_ctas = ctas.ilog2();
    let mut config =
        grid(rows.saturating_mul(ctas), packs.div_ceil(ctas).next_multiple_of(WARP_SIZE));
    append_padding(&mut config, &mut params.padding);
    config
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
