//! Chooses a kernel and a grid. Nothing here affects the bits of the result.
//!
//! Work that needs a whole row (an epilogue, or a per-token scale) goes to a *row kernel*, which gives
//! each row one CTA or one cluster. All other work goes to a *tile kernel*, which cuts the matrix into
//! rectangles, one for each CTA.

use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_kernels::element::{DType, PACK};
use warpweld_kernels::fused::{RowParams, Shape, Tiles, shared_bytes};
use warpweld_kernels::quant::{Blocking, Code, Padding, Quantized, Scaling};
use warpweld_kernels::quantizers::{QuantizeParams, TILE_STEPS, WIDE_PACKS};
use warpweld_kernels::table::{Variant, quantize};
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use super::format::Format;
use super::shape::{MAX_COUNT, too_large};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;

/// The threads of a small CTA: one warp for each of an SM's four schedulers.
const SMALL_CTA: u32 = 128;
/// The fewest threads that share a row of a tile. Fewer would not fill a cache line.
const MIN_LANES: u32 = 8;
/// The threads that keep an SM busy. With more work than that, each thread takes more steps.
const BUSY_THREADS_PER_SM: u64 = 1024;
/// The groups of four scales that each thread of a padding CTA zeroes.
const QUADS_PER_PADDING_THREAD: u32 = 4;
const MOVE_SCALES_THREADS: u32 = 256;

pub(super) type Quantizer = &'static Kernel<QuantizeParams>;

/// The variant that is compiled for one format. It takes only aligned input with no epilogue, clamp or row
/// sums. It lacks `f32`, which has so many bytes to move that the general kernels are as fast.
fn specialized(format: Format) -> &'static Variant<QuantizeParams> {
    match format {
        Format::Int8 => &quantize::int8,
        Format::Int8PerToken => &quantize::int8_per_token,
        Format::Fp8 => &quantize::fp8,
        Format::Fp8PerToken => &quantize::fp8_per_token,
        Format::Fp8PerGroup => &quantize::fp8_per_group,
        Format::Fp8PerBlock => &quantize::fp8_per_block,
        Format::Nvfp4 => &quantize::nvfp4,
        Format::Mxfp4 => &quantize::mxfp4,
        Format::Mxfp8 => &quantize::mxfp8,
    }
}

/// Every kernel that [`quantize()`] can choose for this format and input type.
pub(super) fn quantizers(format: Format, dtype: DType) -> impl Iterator<Item = Quantizer> {
    let amax = (format == Format::Nvfp4).then_some(&quantize::amax);
    let general = [
        &quantize::unaligned,
        &quantize::fused_cluster,
        &quantize::fused,
        &quantize::fused_multi_pass,
    ];
    let variants = [specialized(format)].into_iter().chain(amax).chain(general);
    variants.filter_map(move |variant| variant.get(dtype))
}

/// Chooses a quantizer, and completes its parameters with the tiles, the cluster size and the padding.
/// `fused` says that the call has an epilogue. The checks refuse an FP8 input for work on whole rows.
pub(super) fn quantize(
    format: Format,
    dtype: DType,
    params: &mut QuantizeParams,
    fused: bool,
    device: &DeviceInfo,
) -> Result<(Quantizer, LaunchConfig)> {
    let RowParams { shape, quantized, .. } = params.rows;
    let variant =
        if quantized.blocking == Blocking::MEASURE { &quantize::amax } else { specialized(format) };
    let specialized = variant.get(dtype);
    let (kernel, mut config) = if fused || quantized.scaling == Scaling::PER_TOKEN {
        let specialized = specialized.filter(|_| !fused && !quantized.limits());
        by_rows(specialized.map(|kernel| (kernel, variant.packs)), dtype, &params.rows, device)
    } else {
        let specialized = specialized.filter(|_| is_wide(&shape, &quantized));
        let hints = TileHints::quantizing(&quantized, specialized.is_some());
        let config;
        (params.tiles, config) = by_tiles(&shape, &params.batch, hints, device)?;
        (specialized.unwrap_or(quantize::unaligned.of(dtype)), config)
    };
    params.rows.shape.log2_group_ctas = config.cluster.ilog2();
    append_padding(&mut config, &mut params.padding);
    Ok((kernel, config))
}

/// Chooses the dequantizer's tiles and grid.
pub(super) fn dequantize(
    shape: &Shape,
    batch: &Batch,
    device: &DeviceInfo,
) -> Result<(Tiles, LaunchConfig)> {
    let hints = TileHints { blocking: Blocking::NONE, step_packs: 1, max_steps: 4, tall: false };
    by_tiles(shape, batch, hints, device)
}

/// Chooses the grid that copies `quads` groups of four scales, and zeroes the padding.
pub(super) fn move_scales(quads: u32, padding: &mut Padding) -> LaunchConfig {
    let mut config = grid(quads.div_ceil(MOVE_SCALES_THREADS), MOVE_SCALES_THREADS);
    append_padding(&mut config, padding);
    config
}

/// A grid with no clusters and no shared memory.
pub(super) fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { blocks, threads, cluster: 1, shared_bytes: 0, dependent: true }
}

/// Appends to the grid the CTAs that zero unused scales.
fn append_padding(config: &mut LaunchConfig, padding: &mut Padding) {
    let blocks = padding.quads.div_ceil(config.threads * QUADS_PER_PADDING_THREAD);
    padding.first_block = config.blocks;
    config.blocks += blocks.next_multiple_of(config.cluster);
}

/// Whether a thread can take [`WIDE_PACKS`] packs in each step, and store their codes in one access.
fn is_wide(&Shape { packs, whole_packs, .. }: &Shape, quantized: &Quantized) -> bool {
    let step_bytes = (WIDE_PACKS * PACK / if quantized.code == Code::E2M1 { 2 } else { 1 }) as u64;
    let codes = quantized.codes.base.address() | quantized.codes.row_bytes;
    whole_packs == packs
        && packs.is_multiple_of(WIDE_PACKS as u32)
        && codes.is_multiple_of(step_bytes)
}

/// Chooses a row kernel. The first that can keep a row in registers wins: the one `specialized` for the
/// format (given with its packs per thread), the one that spreads a row over a cluster, or the one that
/// gives it a CTA. Any other row is read again for each pass.
fn by_rows(
    specialized: Option<(Quantizer, u32)>,
    dtype: DType,
    params: &RowParams,
    device: &DeviceInfo,
) -> (Quantizer, LaunchConfig) {
    let Shape { rows, packs, whole_packs, .. } = params.shape;
    let (clustered, register_resident) =
        (quantize::fused_cluster.of(dtype), quantize::fused.of(dtype));
    let (clustered_packs, max_packs) = (quantize::fused_cluster.packs, quantize::fused.packs);
    // Whether a CTA can have a thread for every `stride` packs of a row.
    let fits = |kernel: Quantizer, stride: u32| {
        whole_packs == packs && packs.div_ceil(stride) <= kernel.entry.largest_block()
    };
    // A cluster pays only while there are idle SMs, and each of its CTAs has enough to do.
    let cluster = (device.multiprocessors / rows).min(packs / SMALL_CTA);
    let cluster = 1 << cluster.clamp(1, device.target.largest_cluster()).ilog2();
    let (kernel, cluster, thread_packs) = match specialized
        .filter(|&(kernel, packs)| fits(kernel, packs))
    {
        // With many rows, half as many packs per thread is a little faster, unless CTAs become large.
        Some((kernel, thread_packs)) if rows > device.multiprocessors && packs <= 8 * SMALL_CTA => {
            (kernel, 1, thread_packs / 2)
        }
        Some((kernel, thread_packs)) => (kernel, 1, thread_packs),
        None if cluster > 1 && fits(clustered, cluster * clustered_packs) => {
            (clustered, cluster, clustered_packs)
        }
        None if fits(register_resident, max_packs) => (register_resident, 1, max_packs),
        None => (quantize::fused_multi_pass.of(dtype), 1, max_packs),
    };
    let cta_packs = packs.div_ceil(cluster);
    let threads = cta_packs.div_ceil(thread_packs).max(cta_packs.min(SMALL_CTA));
    let threads = threads.clamp(1, kernel.entry.largest_block()).next_multiple_of(WARP_SIZE);
    let steps = if params.sums_rows() { cta_packs.div_ceil(threads).max(max_packs) } else { 1 };
    let shared_bytes = shared_bytes(cluster * threads, steps);
    (kernel, LaunchConfig { cluster, shared_bytes, ..grid(rows * cluster, threads) })
}

/// What the choice of a tile's shape needs to know about the kernel and the format.
#[derive(Clone, Copy)]
struct TileHints {
    /// Which elements share a scale, and so must lie in one tile.
    blocking: Blocking,
    /// The packs that a thread takes in one step.
    step_packs: u32,
    /// The steps that a thread takes in a large grid. More steps spread the cost of starting a thread.
    max_steps: u64,
    /// Whether the scales of neighbouring rows share cache lines, so that a tall tile fills whole lines.
    tall: bool,
}

impl TileHints {
    fn quantizing(&Quantized { code, blocking, grid, .. }: &Quantized, wide: bool) -> Self {
        let tall = grid.quad_bytes > 4 * grid.scale_bytes;
        let max_steps = match blocking {
            _ if tall || !wide || code == Code::E2M1 => 4,
            Blocking::NONE => 1,
            _ => 2,
        };
        Self { blocking, step_packs: if wide { WIDE_PACKS as u32 } else { 1 }, max_steps, tall }
    }
}

/// Cuts each entry of the batch into tiles. A tile is `lanes` threads wide, and each thread takes `steps`
/// steps along its row.
fn by_tiles(
    shape: &Shape,
    batch: &Batch,
    hints: TileHints,
    device: &DeviceInfo,
) -> Result<(Tiles, LaunchConfig)> {
    let (rows, blocking) = (batch.rows.value(), hints.blocking);
    // The lengths of a row and of a scale's block, in steps of one thread.
    let row_steps = shape.packs / hints.step_packs;
    let block_steps = blocking.width() / (hints.step_packs * PACK as u32);
    let (threads, lanes, steps) = if blocking == Blocking::SQUARE {
        let lanes = block_steps / TILE_STEPS as u32;
        (lanes * blocking.width(), lanes, TILE_STEPS as u32)
    } else {
        let busy_threads = BUSY_THREADS_PER_SM * u64::from(device.multiprocessors.max(1));
        let waves = u64::from(shape.rows) * u64::from(row_steps) / busy_threads;
        let threads = if waves == 0 { SMALL_CTA } else { 2 * SMALL_CTA };
        let steps = 1 << waves.clamp(1, hints.max_steps).ilog2();
        let lanes_per_scale = if blocking.spans_lanes() { block_steps } else { 1 };
        let min_lanes = lanes_per_scale.max(row_steps.next_power_of_two().min(MIN_LANES));
        let lanes = tile_lanes([rows, row_steps], threads, steps, min_lanes, hints.tall);
        (threads, lanes, steps.min(row_steps.div_ceil(lanes)))
    };
    let (across, down) = (row_steps.div_ceil(lanes * steps), rows.div_ceil(threads / lanes));
    let blocks = (shape.rows / rows) as usize * down as usize * across as usize;
    if blocks > MAX_COUNT {
        return Err(too_large("input", blocks, "tiles"));
    }
    let (across, down) = (Divisor::new(across), Divisor::new(down));
    let shared_bytes = if blocking.spans_tile() { shared_bytes(threads, 1) } else { 0 };
    let config = LaunchConfig { shared_bytes, ..grid(blocks as u32, threads) };
    Ok((Tiles { across, down, lane_shift: lanes.ilog2(), steps }, config))
}

/// Chooses how many threads share a row of a tile. Among the widths that leave few threads idle, it takes
/// the narrowest if `tall`, and otherwise the widest.
fn tile_lanes(
    [rows, row_steps]: [u32; 2],
    threads: u32,
    steps: u32,
    min_lanes: u32,
    tall: bool,
) -> u32 {
    let tiles = |lanes: u32| {
        u64::from(row_steps.div_ceil(lanes * steps)) * u64::from(rows.div_ceil(threads / lanes))
    };
    let widths = || (min_lanes.ilog2()..=threads.ilog2()).map(|shift| 1 << shift);
    let min_tiles = widths().map(tiles).min().unwrap_or_default();
    let mut efficient = widths().filter(|&lanes| tiles(lanes) <= min_tiles + min_tiles / 16);
    if tall { efficient.next() } else { efficient.next_back() }.unwrap_or(min_lanes)
}
