//! Gives each row a CTA or a cluster.

use warpweld_kernels::element::DType;
use warpweld_kernels::fused::{Shape, shared_bytes};
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::table::Variant;
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use super::grid::{SMALL_CTA, append_padding, grid};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;

/// The steps along a row that a thread of a multi-pass kernel takes, unless its CTA would be too large.
const MULTI_PASS_STEPS: u32 = 4;

/// The row kernels that can do a call. The first that has the input's type and can keep a row in registers
/// wins.
pub(crate) struct RowKernels<P: 'static> {
    /// A kernel for one format that gives a row a CTA.
    pub specialized: Option<&'static Variant<P>>,
    /// A kernel that spreads a row over a cluster.
    pub clustered: Option<&'static Variant<P>>,
    /// A kernel that gives a row a CTA.
    pub resident: Option<&'static Variant<P>>,
    /// The kernel for any other row, which it reads again for each pass. It has every type.
    pub multi_pass: &'static Variant<P>,
}

impl<P> RowKernels<P> {
    /// Every variant that [`Self::choose`] can take.
    pub fn variants(self) -> impl Iterator<Item = &'static Variant<P>> {
        [self.specialized, self.clustered, self.resident, Some(self.multi_pass)]
            .into_iter()
            .flatten()
    }

    /// Chooses a kernel and its grid, and completes the parameters with the cluster size and the padding.
    pub fn choose(
        &self,
        dtype: DType,
        params: &mut QuantizeParams,
        device: &DeviceInfo,
    ) -> (&'static Kernel<P>, LaunchConfig) {
        let Shape { rows, packs, whole_packs, .. } = params.rows.shape;
        // The kernel and its packs per thread, if this many CTAs of it have the threads to keep a row.
        let fitting = |variant: Option<&Variant<P>>, ctas: u32| {
            let (kernel, thread_packs) = (variant?.get(dtype)?, variant?.packs);
            let fits = packs.div_ceil(ctas * thread_packs) <= kernel.entry.largest_block();
            (whole_packs == packs && fits).then_some((kernel, ctas, thread_packs))
        };
        // A cluster pays only while there are idle SMs, and each of its CTAs has enough to do.
        let cluster = (device.multiprocessors / rows).min(packs / SMALL_CTA);
        let cluster = 1 << cluster.clamp(1, device.target.largest_cluster()).ilog2();
        // With many rows, half as many packs per thread is a little faster, unless CTAs become large.
        let halves = rows > device.multiprocessors && packs <= 8 * SMALL_CTA;
        let (kernel, cluster, thread_packs) = fitting(self.specialized, 1)
            .map(|(kernel, ctas, packs)| (kernel, ctas, if halves { packs / 2 } else { packs }))
            .or_else(|| fitting(self.clustered.filter(|_| cluster > 1), cluster))
            .or_else(|| fitting(self.resident, 1))
            .unwrap_or_else(|| (self.multi_pass.of(dtype), 1, MULTI_PASS_STEPS));
        let cta_packs = packs.div_ceil(cluster);
        let threads = cta_packs.div_ceil(thread_packs).max(cta_packs.min(SMALL_CTA));
        let threads = threads.clamp(1, kernel.entry.largest_block()).next_multiple_of(WARP_SIZE);
        let steps =
            if params.rows.sums_rows() { cta_packs.div_ceil(threads).max(thread_packs) } else { 1 };
        let shared_bytes = shared_bytes(cluster * threads, steps);
        let mut config = LaunchConfig { cluster, shared_bytes, ..grid(rows * cluster, threads) };
        params.rows.shape.log2_group_ctas = cluster.ilog2();
        append_padding(&mut config, &mut params.padding);
        (kernel, config)
    }
}
