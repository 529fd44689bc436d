//! Packs rows into CTAs, for the kernels of the packed schedule.

use warpweld_kernels::element::DType;
use warpweld_kernels::fused::{Packing, Shape};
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
    let shared_bytes = params.packing.shared_bytes();
    let mut config =
        LaunchConfig { shared_bytes, ..grid(rows.div_ceil(cta_rows), cta_rows * threads) };
    // Only the CTAs that start before the previous kernel ends can gain from a prefetch.
    params.rows.shape.prefetches = u32::from(config.blocks <= 2 * device.multiprocessors);
    append_padding(&mut config, &mut params.padding);
    Some((kernel, config))
}
