//! Cuts a matrix into tiles, one for each CTA.

use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_kernels::element::PACK;
use warpweld_kernels::fused::{Shape, Tiles, shared_bytes};
use warpweld_kernels::quant::{Blocking, Code, Quantized};
use warpweld_kernels::quantizers::{QuantizeParams, TILE_STEPS, WIDE_PACKS};

use super::grid::{SMALL_CTA, append_padding, grid};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;
use crate::ops::quantize::shape::{MAX_COUNT, too_large};

/// The fewest threads that share a row of a tile. Fewer would not fill a cache line.
const MIN_LANES: u32 = 8;
/// The threads that keep an SM busy. With more work than that, each thread takes more steps.
const BUSY_THREADS_PER_SM: u64 = 1024;

/// Chooses the grid of a tile kernel, and completes its parameters with the tiles and the padding.
pub(crate) fn tiles(
    params: &mut QuantizeParams,
    hints: TileHints,
    device: &DeviceInfo,
) -> Result<LaunchConfig> {
    let (tiles, mut config) = by_tiles(&params.rows.shape, &params.batch, hints, device)?;
    (params.tiles, params.rows.shape.log2_group_ctas) = (tiles, 0);
    append_padding(&mut config, &mut params.padding);
    Ok(config)
}

/// Chooses the dequantizer's tiles and grid.
pub(crate) fn dequantize(
    shape: &Shape,
    batch: &Batch,
    device: &DeviceInfo,
) -> Result<(Tiles, LaunchConfig)> {
    let hints = TileHints {
        blocking: Blocking::NONE,
        step_packs: 1,
        max_steps: 4,
        min_steps: 1,
        min_lanes: MIN_LANES,
        tall: false,
    };
    by_tiles(shape, batch, hints, device)
}

/// Whether a thread can take [`WIDE_PACKS`] packs in each step, and store their codes in one access.
pub(crate) fn is_wide(&Shape { packs, whole_packs, .. }: &Shape, quantized: &Quantized) -> bool {
    let step_bytes = (WIDE_PACKS * PACK / if quantized.code == Code::E2M1 { 2 } else { 1 }) as u64;
    let codes = quantized.codes.base.address() | quantized.codes.row_bytes;
    whole_packs == packs
        && packs.is_multiple_of(WIDE_PACKS as u32)
        && codes.is_multiple_of(step_bytes)
}

/// What the choice of a tile's shape needs to know about the kernel and the format.
#[derive(Clone, Copy)]
pub(crate) struct TileHints {
    /// Which elements share a scale, and so must lie in one tile.
    pub blocking: Blocking,
    /// The packs that a thread takes in one step.
    pub step_packs: u32,
    /// The steps that a thread takes in a large grid. More steps spread the cost of starting a thread.
    pub max_steps: u64,
    /// The steps that a thread takes in a small grid, which are at most `max_steps`.
    pub min_steps: u64,
    /// The fewest threads that share a row which is long enough for them.
    pub min_lanes: u32,
    /// Whether the scales of neighbouring rows share cache lines, so that a tall tile fills whole lines.
    pub tall: bool,
}

impl TileHints {
    /// The hints for a quantizer. `wide` says that a thread takes [`WIDE_PACKS`] packs in each step.
    pub fn quantizing(&Quantized { code, blocking, grid, .. }: &Quantized, wide: bool) -> Self {
        let tall = grid.quad_bytes > 4 * grid.scale_bytes;
        let max_steps = match blocking {
            _ if tall || !wide || code == Code::E2M1 => 4,
            Blocking::NONE => 1,
            _ => 2,
        };
        let step_packs = if wide { WIDE_PACKS as u32 } else { 1 };
        Self { blocking, step_packs, max_steps, min_steps: 1, min_lanes: MIN_LANES, tall }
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
        let steps = 1 << waves.clamp(hints.min_steps, hints.max_steps).ilog2();
        let lanes_per_scale = if blocking.spans_lanes() { block_steps } else { 1 };
        let min_lanes = lanes_per_scale.max(row_steps.next_power_of_two().min(hints.min_lanes));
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
