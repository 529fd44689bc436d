//! Packs rows into CTAs, for the kernels of the packed schedule.

use warpweld_kernels::element::DType;
use warpweld_kernels::fused::steps::Steps;
use warpweld_kernels::fused::{Packing, RowParams, Shape};
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::table::Variant;
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use super::grid::{SMALL_CTA, append_padding, grid};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;

/// The most threads in a CTA of several rows. All rows wait for the slowest, so beyond this it is better to
/// leave some lanes idle.
const MAX_SHARED_CTA: u32 = 2 * SMALL_CTA;
/// With this many packs for each SM, a call's time is that of all its instructions, and not of one thread's.
const BUSY_PACKS_PER_SM: u64 = 4096;
/// Rows are prefetched this many packs for each SM ahead, which is about a microsecond of reading. From four
/// times as far, the L2 cache would drop some before they are loaded.
const PREFETCHED_PACKS_PER_SM: u32 = 2048;

/// Whether a call has enough work to keep the GPU busy.
pub(crate) fn is_busy(shape: &Shape, device: &DeviceInfo) -> bool {
    let all_packs = u64::from(shape.rows) * u64::from(shape.packs);
    all_packs >= BUSY_PACKS_PER_SM * u64::from(device.multiprocessors)
}

/// Chooses the grid of a packed kernel, and completes its parameters with the packing and the padding.
/// Returns `None` if the variant lacks the type, or if the rows are not aligned or are too long.
pub(crate) fn packed<P>(
    variant: &Variant<P>,
    dtype: DType,
    params: &mut QuantizeParams,
    device: &DeviceInfo,
) -> Option<(&'static Kernel<P>, LaunchConfig)> {
    let (kernel, Shape { rows, packs, whole_packs, .. }) = (variant.get(dtype)?, params.rows.shape);
    if whole_packs != packs || packs > kernel.entry.largest_block() * variant.packs {
        return None;
    }
    let mut threads = Packing::threads_for(packs, variant.packs);
    // These are the fewest rows that fill whole warps.
    let mut cta_rows = WARP_SIZE >> threads.trailing_zeros().min(WARP_SIZE.ilog2());
    let fills_gpu = |cta_rows: u32| rows / cta_rows >= device.multiprocessors;
    if !WARP_SIZE.is_multiple_of(threads)
        && (cta_rows * threads > MAX_SHARED_CTA || !fills_gpu(cta_rows))
    {
        (threads, cta_rows) = (threads.next_multiple_of(WARP_SIZE), 1);
    }
    // The GPU starts only about one CTA in each cycle, which is too few if they are tiny.
    while 2 * cta_rows * threads <= SMALL_CTA && fills_gpu(2 * cta_rows) {
        cta_rows *= 2;
    }
    params.packing = Packing::new(cta_rows, threads, variant.packs);
    if let Some(ahead) = rows_ahead(params, device) {
        params.packing.prefetch_ahead(ahead, rows);
    }
    let shared_bytes = params.packing.shared_bytes();
    let mut config =
        LaunchConfig { shared_bytes, ..grid(rows.div_ceil(cta_rows), cta_rows * threads) };
    // Only the CTAs that start before the previous kernel ends can gain from a prefetch.
    params.rows.shape.prefetches = u32::from(config.blocks <= 2 * device.multiprocessors);
    append_padding(&mut config, &mut params.padding);
    Some((kernel, config))
}

/// How many rows ahead of their own threads should prefetch, if at all. That pays only for a norm which
/// computes for long beside the bytes that it moves.
fn rows_ahead(params: &QuantizeParams, device: &DeviceInfo) -> Option<u32> {
    let RowParams { shape, epilogue, .. } = &params.rows;
    let has = |step| epilogue.steps().contains(step);
    let quantizes_a_norm = has(Steps::NORM) && !has(Steps::RESIDUAL) && params.rows.stores_codes();
    let is_costly = quantizes_a_norm || has(Steps::SANDWICH) || has(Steps::LAYER_NORM);
    // Some older GPUs have too small an L2 cache, and rows beyond a count are never read.
    if !is_costly || !device.target.has_sm90() || !params.batch.counts.is_null() {
        return None;
    }
    let loaded_packs = shape.packs.max(1) << u32::from(has(Steps::RESIDUAL));
    let ahead = (PREFETCHED_PACKS_PER_SM * device.multiprocessors).div_ceil(loaded_packs);
    // The first wave of CTAs loads its rows at once anyway.
    (shape.rows / 4 >= ahead).then_some(ahead)
}
