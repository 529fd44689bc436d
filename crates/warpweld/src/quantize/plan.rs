//! Chooses a kernel and a grid. Nothing here affects the result's bits.

use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_kernels::element::PACK;
use warpweld_kernels::quant::kernels::{QuantizeParams, ROW_PACKS, TILE_STEPS, WIDE_PACKS};
use warpweld_kernels::quant::{Blocking, Code, Padding, Scaling};
use warpweld_kernels::row::{Shape, Tiles, shared_bytes};
use warpweld_simt::warp::WARP_SIZE;

use super::kernels::{Family, Kernel};
use super::{MAX_COUNT, too_large};
use crate::Result;
use crate::device::Geometry;

const TILE_THREADS: u32 = 256;
/// One warp for each scheduler.
const SMALLEST_BLOCK: u32 = 128;
/// Fewer neighbours than this would not fill a cache line.
const FEWEST_LANES: u32 = 8;
/// Threads for each multiprocessor, beyond which it is better that each does more.
const BUSY_THREADS: u64 = 1024;
const MOST_STEPS: u64 = 4;
const QUADS_PER_PADDING_THREAD: u32 = 4;

/// Fills in the parameters' tiles and padding.
pub(super) fn choose(
    family: &Family,
    params: &mut QuantizeParams,
    fused: bool,
    multiprocessors: u32,
) -> Result<(Kernel, Geometry)> {
    let (shape, quantized) = (params.rows.shape, params.rows.quantized);
    let measures = quantized.blocking == Blocking::MEASURE;
    let own = if measures { family.measure } else { family.own };
    let (kernel, mut geometry) = match family.fused {
        Some(general) if fused || quantized.scaling == Scaling::PER_TOKEN => {
            let sums = params.rows.epilogue.normalises() || quantized.sums_rows();
            by_rows(
                own.filter(|_| !fused && !quantized.limits()).unwrap_or(general[0]),
                general[1],
                &shape,
                sums,
                multiprocessors,
            )
        }
        _ => {
            let (kernel, packs) = match own {
                Some(own) if is_wide(params) => (own, WIDE_PACKS as u32),
                _ => (family.ragged, 1),
            };
            let geometry;
            (params.tiles, geometry) =
                by_tiles(&shape, &params.batch, quantized.blocking, packs, multiprocessors)?;
            (kernel, geometry)
        }
    };
    append_padding(&mut geometry, &mut params.padding);
    Ok((kernel, geometry))
}

/// Adds the blocks that zero unused scales.
pub(super) fn append_padding(geometry: &mut Geometry, padding: &mut Padding) {
    padding.first_block = geometry.blocks;
    geometry.blocks += padding.quads.div_ceil(geometry.threads * QUADS_PER_PADDING_THREAD);
}

pub(super) fn grid(blocks: u32, threads: u32) -> Geometry {
    Geometry { blocks, threads, cluster: 1, shared_bytes: 0, dependent: true }
}

/// Whether rows are made of whole, aligned runs of [`WIDE_PACKS`].
fn is_wide(params: &QuantizeParams) -> bool {
    let (Shape { packs, whole_packs, .. }, quantized) = (params.rows.shape, &params.rows.quantized);
    let run_bytes = WIDE_PACKS * PACK / if quantized.code == Code::E2M1 { 2 } else { 1 };
    let codes = quantized.codes.base.address() | quantized.codes.row_bytes;
    whole_packs == packs && packs % WIDE_PACKS as u32 == 0 && codes % run_bytes as u64 == 0
}

/// A block for each row. With few rows, each gets as many threads as it can use.
fn by_rows(
    held: Kernel,
    streamed: Kernel,
    shape: &Shape,
    sums: bool,
    multiprocessors: u32,
) -> (Kernel, Geometry) {
    let fewest = shape.packs.div_ceil(ROW_PACKS as u32);
    let holds = shape.whole_packs == shape.packs && fewest <= held.entry.largest_block();
    let kernel = if holds { held } else { streamed };
    let widest =
        if shape.rows <= multiprocessors { kernel.entry.largest_block() } else { SMALLEST_BLOCK };
    let threads = fewest.max(shape.packs.min(widest)).clamp(1, kernel.entry.largest_block());
    let threads = threads.next_multiple_of(WARP_SIZE);
    let turns = if holds { ROW_PACKS as u32 } else { shape.packs.div_ceil(threads) };
    let shared_bytes = shared_bytes(threads, if sums { turns.max(1) } else { 1 });
    (kernel, Geometry { shared_bytes, ..grid(shape.rows, threads) })
}

/// Cuts each entry into tiles, for threads that take `packs` in a step.
pub(super) fn by_tiles(
    shape: &Shape,
    batch: &Batch,
    blocking: Blocking,
    packs: u32,
    multiprocessors: u32,
) -> Result<(Tiles, Geometry)> {
    let (rows, runs) = (batch.rows.value(), shape.packs / packs);
    let block_runs = blocking.width() / (packs * PACK as u32);
    let (threads, lanes, steps) = if blocking == Blocking::SQUARE {
        let lanes = block_runs / TILE_STEPS as u32;
        (lanes * blocking.width(), lanes, TILE_STEPS as u32)
    } else {
        let each = u64::from(shape.rows) * u64::from(runs) / u64::from(multiprocessors.max(1));
        let threads = if each < u64::from(TILE_THREADS) { SMALLEST_BLOCK } else { TILE_THREADS };
        let steps = 1 << (each / BUSY_THREADS).clamp(1, MOST_STEPS).ilog2();
        let sharing = if blocking.spans_lanes() { block_runs } else { 1 };
        let fewest = sharing.max(runs.next_power_of_two().min(FEWEST_LANES));
        let lanes = tile_lanes([rows, runs], threads, steps, fewest);
        (threads, lanes, steps.min(runs.div_ceil(lanes)))
    };
    let (across, down) = (runs.div_ceil(lanes * steps), rows.div_ceil(threads / lanes));
    let blocks = (shape.rows / rows) as usize * down as usize * across as usize;
    if blocks > MAX_COUNT {
        return Err(too_large("input", blocks, "tiles"));
    }
    let (across, down) = (Divisor::new(across), Divisor::new(down));
    let shared_bytes = if blocking.spans_tile() { shared_bytes(threads, 1) } else { 0 };
    let geometry = Geometry { shared_bytes, ..grid(blocks as u32, threads) };
    Ok((Tiles { across, down, lane_shift: lanes.ilog2(), steps }, geometry))
}

/// How many threads share a row: as many as can, unless fewer leave clearly fewer idle.
fn tile_lanes([rows, runs]: [u32; 2], threads: u32, steps: u32, fewest: u32) -> u32 {
    let tiles = |lanes: u32| {
        u64::from(runs.div_ceil(lanes * steps)) * u64::from(rows.div_ceil(threads / lanes))
    };
    let choices = || (fewest.ilog2()..=threads.ilog2()).rev().map(|shift| 1 << shift);
    let least = choices().map(tiles).min().unwrap_or_default();
    choices().find(|&lanes| tiles(lanes) <= least + least / 16).unwrap_or(fewest)
}
