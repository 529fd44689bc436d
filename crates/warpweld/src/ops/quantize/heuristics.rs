//! Chooses a kernel and a grid. Nothing here affects the result's bits.

use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_kernels::element::PACK;
use warpweld_kernels::quant::kernels::{QuantizeParams, ROW_PACKS, TILE_STEPS, WIDE_PACKS};
use warpweld_kernels::quant::{Blocking, Code, Padding, Quantized, Scaling};
use warpweld_kernels::row::{RowParams, Shape, Tiles, shared_bytes};
use warpweld_simt::warp::WARP_SIZE;

use super::kernels::{Family, Kernel};
use super::{MAX_COUNT, too_large};
use crate::device::LaunchConfig;
use crate::{DeviceInfo, Result};

/// One warp for each scheduler.
const SMALL_BLOCK: u32 = 128;
/// Fewer neighbours than this would not fill a cache line.
const FEWEST_LANES: u32 = 8;
/// Threads for each multiprocessor, beyond which it is better that each does more.
const BUSY_THREADS: u64 = 1024;
const QUADS_PER_PADDING_THREAD: u32 = 4;

/// Fills in the parameters' tiles, teams and padding.
pub(super) fn choose(
    family: &Family,
    params: &mut QuantizeParams,
    fused: bool,
    device: &DeviceInfo,
) -> Result<(Kernel, LaunchConfig)> {
    let RowParams { shape, quantized, .. } = params.rows;
    let own = if quantized.blocking == Blocking::MEASURE { family.measure } else { family.own };
    let (kernel, mut config) = match family.fused {
        Some(general) if fused || quantized.scaling == Scaling::PER_TOKEN => {
            by_rows(own.filter(|_| !fused && !quantized.limits()), general, &params.rows, device)
        }
        _ => {
            let own = own.filter(|_| is_wide(&shape, &quantized));
            let grain = Grain::encoding(&quantized, own.is_some());
            let config;
            (params.tiles, config) = by_tiles(&shape, &params.batch, grain, device)?;
            (own.unwrap_or(family.ragged), config)
        }
    };
    params.rows.shape.log2_group_ctas = config.cluster.ilog2();
    append_padding(&mut config, &mut params.padding);
    Ok((kernel, config))
}

/// Adds the blocks that zero unused scales.
pub(super) fn append_padding(config: &mut LaunchConfig, padding: &mut Padding) {
    let blocks = padding.quads.div_ceil(config.threads * QUADS_PER_PADDING_THREAD);
    padding.first_block = config.blocks;
    config.blocks += blocks.next_multiple_of(config.cluster);
}

pub(super) fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { blocks, threads, cluster: 1, shared_bytes: 0, dependent: true }
}

/// Whether rows are made of whole, aligned runs of [`WIDE_PACKS`].
fn is_wide(&Shape { packs, whole_packs, .. }: &Shape, quantized: &Quantized) -> bool {
    let run_bytes = (WIDE_PACKS * PACK / if quantized.code == Code::E2M1 { 2 } else { 1 }) as u64;
    let codes = quantized.codes.base.address() | quantized.codes.row_bytes;
    whole_packs == packs
        && packs.is_multiple_of(WIDE_PACKS as u32)
        && codes.is_multiple_of(run_bytes)
}

fn by_rows(
    own: Option<Kernel>,
    [spread, held, streamed]: [Kernel; 3],
    rows: &RowParams,
    device: &DeviceInfo,
) -> (Kernel, LaunchConfig) {
    let (Shape { rows: count, packs, whole_packs, .. }, most) = (rows.shape, ROW_PACKS as u32);
    let holds = |kernel: Kernel, each: u32| {
        whole_packs == packs && packs.div_ceil(each) <= kernel.entry.largest_block()
    };
    let team = (device.multiprocessors / count).min(packs / SMALL_BLOCK);
    let team = 1 << team.clamp(1, device.target.largest_cluster()).ilog2();
    // Each with its blocks in a team, and the packs that a thread should take.
    let (kernel, team, each) = match own.filter(|own| holds(own, most)) {
        // Half the packs stream a little faster, unless that makes blocks large.
        Some(own) if count > device.multiprocessors && packs <= 8 * SMALL_BLOCK => {
            (own, 1, most / 2)
        }
        Some(own) => (own, 1, most),
        None if team > 1 && holds(spread, team) => (spread, team, 1),
        None if holds(held, most) => (held, 1, most),
        None => (streamed, 1, most),
    };
    let filled = packs.div_ceil(team);
    let threads = filled.div_ceil(each).max(filled.min(SMALL_BLOCK));
    let threads = threads.clamp(1, kernel.entry.largest_block()).next_multiple_of(WARP_SIZE);
    let sums = rows.epilogue.normalises() || rows.quantized.sums_rows();
    let turns = if sums { filled.div_ceil(threads).max(most) } else { 1 };
    let shared_bytes = shared_bytes(team * threads, turns);
    (kernel, LaunchConfig { cluster: team, shared_bytes, ..grid(count * team, threads) })
}

/// What shapes a kernel's tiles.
#[derive(Clone, Copy)]
pub(super) struct Grain {
    blocking: Blocking,
    /// Packs in a thread's step.
    packs: u32,
    /// The steps that a thread of a large grid takes. They spread the cost of starting it.
    steps: u64,
    /// Whether the scales of neighbouring rows share cache lines, which a tall tile fills at once.
    tall: bool,
}

impl Grain {
    pub const DECODING: Self = Self { blocking: Blocking::NONE, packs: 1, steps: 4, tall: false };

    fn encoding(&Quantized { code, blocking, grid, .. }: &Quantized, wide: bool) -> Self {
        let tall = grid.quad_bytes > 4 * grid.scale_bytes;
        let steps = match blocking {
            _ if tall || !wide || code == Code::E2M1 => 4,
            Blocking::NONE => 1,
            _ => 2,
        };
        Self { blocking, packs: if wide { WIDE_PACKS as u32 } else { 1 }, steps, tall }
    }
}

/// Cuts each entry into tiles.
pub(super) fn by_tiles(
    shape: &Shape,
    batch: &Batch,
    grain: Grain,
    device: &DeviceInfo,
) -> Result<(Tiles, LaunchConfig)> {
    let (rows, runs, blocking) = (batch.rows.value(), shape.packs / grain.packs, grain.blocking);
    let block_runs = blocking.width() / (grain.packs * PACK as u32);
    let (threads, lanes, steps) = if blocking == Blocking::SQUARE {
        let lanes = block_runs / TILE_STEPS as u32;
        (lanes * blocking.width(), lanes, TILE_STEPS as u32)
    } else {
        let room = BUSY_THREADS * u64::from(device.multiprocessors.max(1));
        let waves = u64::from(shape.rows) * u64::from(runs) / room;
        let threads = if waves == 0 { SMALL_BLOCK } else { 2 * SMALL_BLOCK };
        let steps = 1 << waves.clamp(1, grain.steps).ilog2();
        let sharing = if blocking.spans_lanes() { block_runs } else { 1 };
        let fewest = sharing.max(runs.next_power_of_two().min(FEWEST_LANES));
        let lanes = tile_lanes([rows, runs], threads, steps, fewest, grain.tall);
        (threads, lanes, steps.min(runs.div_ceil(lanes)))
    };
    let (across, down) = (runs.div_ceil(lanes * steps), rows.div_ceil(threads / lanes));
    let blocks = (shape.rows / rows) as usize * down as usize * across as usize;
    if blocks > MAX_COUNT {
        return Err(too_large("input", blocks, "tiles"));
    }
    let (across, down) = (Divisor::new(across), Divisor::new(down));
    let shared_bytes = if blocking.spans_tile() { shared_bytes(threads, 1) } else { 0 };
    let config = LaunchConfig { shared_bytes, ..grid(blocks as u32, threads) };
    Ok((Tiles { across, down, lane_shift: lanes.ilog2(), steps }, config))
}

/// How many threads share a row. Of the numbers that leave few idle, the least if `tall`, else the most.
fn tile_lanes([rows, runs]: [u32; 2], threads: u32, steps: u32, fewest: u32, tall: bool) -> u32 {
    let tiles = |lanes: u32| {
        u64::from(runs.div_ceil(lanes * steps)) * u64::from(rows.div_ceil(threads / lanes))
    };
    let choices = || (fewest.ilog2()..=threads.ilog2()).map(|shift| 1 << shift);
    let least = choices().map(tiles).min().unwrap_or_default();
    let mut good = choices().filter(|&lanes| tiles(lanes) <= least + least / 16);
    if tall { good.next() } else { good.next_back() }.unwrap_or(fewest)
}
