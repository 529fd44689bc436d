//! The producer: the warpgroup that loads chunks and stores their outputs.
//!
//! With `cp.async`, each warp moves the rows of 16 tokens. With TMA, the first two warps each store one
//! consumer's outputs and then load its values, the third loads `K` and `Q`, and the fourth the factors.

use warpweld_simt::async_copy::{self, copy_or_zero};
use warpweld_simt::bulk::{TensorMap, copy_tile, prefetch_map};
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::{WARP_SIZE, lane_id, sync_warp, warp_shuffle_idx};

use super::factors::{MATRICES, Method, RECORD_BYTES};
use super::params::ScanParams;
use super::smem::{SharedStorage, Stage};
use crate::element::Half;
use crate::recurrent::scheduler::{PackedWorkTile, Span, WorkTile};
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{COPY_ITERS, GlobalTile, TILE, TILE_BYTES, WARP_TILES};

const MAP: usize = size_of::<TensorMap>();
const KEYS_WARP: u32 = 2;
const FACTORS_WARP: u32 = 3;

/// Starts to fetch the tensor maps.
///
/// # Safety
/// The target is `sm_90a`, and the launch uses TMA.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn prefetch_maps() {
    // SAFETY: the four maps are the kernel's first parameters.
    unsafe {
        prefetch_map::<0>();
        prefetch_map::<MAP>();
        prefetch_map::<{ 2 * MAP }>();
        prefetch_map::<{ 3 * MAP }>();
    }
}

/// Runs the producer.
///
/// # Safety
/// The first warpgroup calls this, in a launch that meets the conditions of [`scan`](super::scan).
/// The consumers run on the same work tile.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half>(
    params: &ScanParams,
    smem: SharedStorage,
    packed: PackedWorkTile,
    warp: u32,
) {
    // The phase parity of each stage's mbarrier, one bit for each stage.
    let mut phases = 0;
    // SAFETY: the work tile names a head that exists, and all roles visit the same spans.
    unsafe {
        packed.for_each_span(
            params,
            #[cfg_attr(gpu, inline(always))]
            |span| {
                if span.length > 0 {
                    let work_tile = &packed.unpack(params);
                    Producer { params, smem, work_tile, warp, span }.stream::<T>(&mut phases);
                }
            },
        );
    }
}

/// The producer's view of one span, which is not empty.
///
/// # Safety
/// The whole warp calls each method. A chunk that it names is one of the span's, and the consumers have
/// finished with the stage.
struct Producer<'a> {
    params: &'a ScanParams,
    smem: SharedStorage,
    work_tile: &'a WorkTile,
    warp: u32,
    span: Span,
}

impl Producer<'_> {
    /// Streams the span's chunks through the pipeline. Each step stores one stage's outputs, starts to load
    /// that stage again, and hands an earlier chunk over to the consumers.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn stream<T: Half>(&self, phases: &mut u32) {
        let (pipeline, span, chunks) = (self.smem.pipeline, self.span, self.span.chunks());
        let (mut write_stage, mut read_stage, mut methods) = (0, 0, Method::TWO_TERMS);
        // SAFETY: all roles pass the same barriers. The barrier that hands a chunk over also ends the
        // consumers' use of the chunk before, and the warp that stores some rows is the one that reloads them.
        unsafe {
            for step in 0..chunks + pipeline.stages {
                no_unroll();
                let tiles = self.smem.stage::<T>(write_stage);
                if self.has_outputs() & (step >= pipeline.stages) {
                    self.store(step - pipeline.stages, tiles, span.uses_tma(step));
                }
                if (step < chunks) & (self.warp == FACTORS_WARP) {
                    self.load_records(step, tiles);
                }
                if span.uses_tma(step) {
                    self.load_by_tma(step, tiles, write_stage, &mut methods);
                } else if step < chunks {
                    self.load_without_tma(step, tiles);
                }
                async_copy::commit();
                write_stage = pipeline.next_stage(write_stage);

                let chunk = step.wrapping_sub(pipeline.prefetch_distance());
                if chunk < chunks {
                    span.wait_for_copies(chunk, pipeline.prefetch_distance());
                    if span.uses_tma(chunk) {
                        self.smem.barrier(read_stage).wait(*phases >> read_stage & 1);
                        *phases ^= 1 << read_stage;
                        sync_warp();
                    }
                    read_stage = pipeline.next_stage(read_stage);
                    sync_threads();
                }
                if if pipeline.overlaps() { chunk == chunks } else { chunk < chunks } {
                    sync_threads();
                }
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn has_outputs(&self) -> bool {
        self.params.tiling.has_outputs != 0
    }

    /// A chunk's first token, and the number of tokens from there to the span's end.
    #[cfg_attr(gpu, inline(always))]
    fn tokens(&self, chunk: u32) -> (u32, u32) {
        (self.span.start + TILE * chunk, self.span.length - TILE * chunk)
    }

    /// One consumer's part of `v` or `o`, from the start of a chunk on. It has no columns if the consumer's
    /// rows lie past the value channels.
    #[cfg_attr(gpu, inline(always))]
    fn channels(&self, tensor: &HeadTensor, chunk: u32, consumer: u32) -> GlobalTile {
        let (token, rows) = self.tokens(chunk);
        tensor
            .global_tile(token, self.work_tile.head, rows, self.params.layer.value_size)
            .right(self.work_tile.first_channel + TILE * consumer)
    }

    /// Stores a chunk's outputs. If TMA is to `reload` the stage, one warp takes each whole tile.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store<T: Half>(&self, chunk: u32, tiles: Stage<T>, reloads: bool) {
        let (o, warp, consumers) = (&self.params.layer.o, self.warp, self.smem.consumers);
        if reloads & (warp >= consumers) {
            return;
        }
        // SAFETY: the consumers have written the tiles, and only the span's tokens are stored.
        unsafe {
            let whole = GlobalTile { rows: TILE, ..self.channels(o, chunk, warp) };
            if reloads & whole.is_aligned() {
                for half in 0..opaque(2) {
                    no_unroll();
                    whole.store_aligned::<T, { 2 * COPY_ITERS }>(tiles.v.after(warp), 2 * half);
                }
                return;
            }
            for part in 0..opaque(if reloads { WARP_TILES as u32 } else { consumers }) {
                no_unroll();
                let (consumer, warp_tile) = if reloads { (warp, part) } else { (part, warp) };
                self.channels(o, chunk, consumer).store(tiles.v.after(consumer), warp_tile);
            }
        }
    }

    /// Starts this warp's part of a chunk's TMA loads. The lanes' `methods` are those of 32 chunks in a row.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_by_tma<T: Half>(
        &self,
        chunk: u32,
        tiles: Stage<T>,
        stage: u32,
        methods: &mut Method,
    ) {
        let [q, k, v, matrices] = &self.params.maps;
        let WorkTile { head, group, first_channel, .. } = *self.work_tile;
        let (token, barrier, warp) = (self.tokens(chunk).0, self.smem.barrier(stage), self.warp);
        let (k_tiles, consumers) = (self.smem.k_tiles, self.smem.consumers);
        // SAFETY: a tile of `v` is free once its warp has synchronized, and one lane arrives on the mbarrier.
        // The maps are the kernel's first parameters, so the offsets name them.
        unsafe {
            let load_matrix = {
                #[cfg_attr(gpu, inline(always))]
                |tile: u32| {
                    let (to, index) = (tiles.n.after(tile), [token, head, TILE * tile]);
                    copy_tile::<{ 3 * MAP }>(to.address(), matrices, index, barrier);
                }
            };
            sync_warp();
            if lane_id() == 0 {
                if warp < consumers {
                    let index = [token, head, first_channel + TILE * warp];
                    copy_tile::<{ 2 * MAP }>(tiles.v.after(warp).address(), v, index, barrier);
                } else if warp == KEYS_WARP {
                    for tile in 0..k_tiles {
                        let index = [token, group, TILE * tile];
                        copy_tile::<MAP>(tiles.k.after(tile).address(), k, index, barrier);
                        if self.has_outputs() {
                            copy_tile::<0>(tiles.q.after(tile).address(), q, index, barrier);
                        }
                    }
                } else if warp == FACTORS_WARP {
                    if self.has_outputs() {
                        load_matrix(0);
                    }
                    load_matrix(1);
                }
            }
            sync_warp();
            if warp == FACTORS_WARP {
                // Only the last tile waits for this load, and only once in many chunks.
                let later = chunk + lane_id();
                if Method::has_one_term::<T>()
                    && chunk.is_multiple_of(WARP_SIZE) & self.span.uses_tma(later)
                {
                    let tokens = self.params.layer.sequences.tokens;
                    *methods = self.params.factors.method(self.tokens(later).0, head, tokens);
                }
                let splits =
                    Method(warp_shuffle_idx(methods.0, chunk % WARP_SIZE)) == Method::TWO_TERMS;
                if lane_id() == 0 {
                    if splits {
                        load_matrix(2);
                    }
                    let for_outputs = if self.has_outputs() { k_tiles + 1 } else { 0 };
                    barrier.arrive_expecting(
                        (k_tiles + 1 + u32::from(splits) + consumers + for_outputs) * TILE_BYTES,
                    );
                }
                sync_warp();
            }
        }
    }

    /// Starts to load this warp's rows of each tile. Rows past the span's end become zeros.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_without_tma<T: Half>(&self, chunk: u32, tiles: Stage<T>) {
        let (layer, &WorkTile { head, group, .. }) = (&self.params.layer, self.work_tile);
        let ((token, rows), warp) = (self.tokens(chunk), afresh(self.warp, chunk));
        let keys = |tensor: &HeadTensor| tensor.global_tile(token, group, rows, layer.key_size);
        // SAFETY: the loads stay within the span's tokens, and go to rows of the stage that are free.
        unsafe {
            for tile in 0..opaque(self.smem.k_tiles) {
                no_unroll();
                keys(&layer.k).right(TILE * tile).load_async(tiles.k.after(tile), warp);
                if self.has_outputs() {
                    keys(&layer.q).right(TILE * tile).load_async(tiles.q.after(tile), warp);
                }
            }
            let matrices = self.params.factors.matrices(token, head, rows);
            for tile in u32::from(!self.has_outputs())..opaque(MATRICES) {
                no_unroll();
                matrices.right(TILE * tile).load_async(tiles.n.after(tile), warp);
            }
            for consumer in 0..opaque(self.smem.consumers) {
                no_unroll();
                self.channels(&layer.v, chunk, consumer).load_async(tiles.v.after(consumer), warp);
            }
        }
    }

    /// Starts to load a chunk's records, one in each lane. Those past the span's end become zeros.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_records<T: Half>(&self, chunk: u32, tiles: Stage<T>) {
        let ((token, rows), tokens) = (self.tokens(chunk), self.params.layer.sequences.tokens);
        let first = self.params.factors.records(token, self.work_tile.head, tokens);
        for line in 0..RECORD_BYTES / 16 {
            let offset = lane_id() * RECORD_BYTES + 16 * line;
            let (to, from) = (tiles.records.0.offset(offset), first.offset(offset.into()));
            // SAFETY: the WY pass has written a record for each two tokens of the chunk.
            unsafe { copy_or_zero(to, from, 2 * lane_id() < rows) };
        }
    }
}
