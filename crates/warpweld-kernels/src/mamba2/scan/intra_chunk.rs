//! Makes each chunk's `M`, a chunk ahead of the carrier. Each warp has a strip of 16 tokens.

use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::{lane_id, sync_warp};

use super::decays::decay_between;
use super::params::ScanParams;
use super::scales::scale_m;
use super::scheduler::{PackedWorkTile, Span, WorkTile};
use super::smem::SharedStorage;
use crate::element::Half;
use crate::tile::{
    Accumulator, AsyncAccumulator, Pair, PerColumn, WARP_ROWS, has_narrow_range, wait_for_mma,
};

/// # Safety
/// The second of three warpgroups calls this, while the others play their parts in the same work.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half, const N_TILES: usize>(
    params: &ScanParams,
    smem: SharedStorage,
    work_tile: PackedWorkTile,
    warp_tile: u32,
) {
    let mut intra_chunk = IntraChunkConsumer::new(smem, warp_tile);
    // SAFETY: the caller's duty.
    unsafe {
        work_tile.for_each_span(
            params,
            #[cfg_attr(gpu, inline(always))]
            |span| {
                let mut stage = 0;
                for chunk in 0..span.chunks() {
                    no_unroll();
                    if span.needs_extra_barrier(chunk, &smem) {
                        sync_threads();
                    }
                    intra_chunk.compute_m::<T, N_TILES>(&span, chunk, stage);
                    stage = smem.pipeline.next_stage(stage);
                    sync_threads();
                    if !smem.pipeline.overlaps() || chunk + 1 == span.chunks() {
                        sync_threads();
                    }
                }
            },
        );
        intra_chunk.finish(params, &work_tile.unpack(params));
    }
}

/// What lasts from chunk to chunk.
pub(super) struct IntraChunkConsumer {
    smem: SharedStorage,
    warp_tile: u32,
    /// The parity of each stage's barrier.
    phases: u32,
    /// In the first pass, the decay over all chunks so far.
    segment_decay: f32,
}

impl IntraChunkConsumer {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(smem: SharedStorage, warp_tile: u32) -> Self {
        Self { smem, warp_tile, phases: 0, segment_decay: 1.0 }
    }

    /// Waits for a chunk's bulk copies, and writes its `M`.
    ///
    /// # Safety
    /// The whole warpgroup calls this, after a barrier that shows the chunk's decays and other copies.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn compute_m<T: Half, const N_TILES: usize>(
        &mut self,
        span: &Span,
        chunk: u32,
        stage: u32,
    ) {
        let (tiles, decays, first) =
            (self.smem.stage::<T>(stage), self.smem.decays(chunk), WARP_ROWS * self.warp_tile);
        // SAFETY: the caller's duty. The carrier has finished with the `M` that this replaces.
        unsafe {
            if span.uses_tma(chunk) {
                self.smem.barrier(stage).wait(self.phases >> stage & 1);
                self.phases ^= 1 << stage;
                sync_warp();
            }
            if !self.smem.has_outputs {
                self.segment_decay *= decays.chunk_decay();
                return;
            }
            // The carrier has no time for this test, so it is made here for the same strip of channels.
            decays.set_may_be_non_finite(
                self.warp_tile,
                tiles.x.load_columns(self.warp_tile).may_be_non_finite(),
            );
            // Products keep shared memory busy, so these go first.
            let later = [0, 1].map(|row_half| {
                decays.cumsum().offset(4 * (first + Pair(row_half).row())).load_f32()
            });
            let earlier = PerColumn::<8>::load(decays.cumsum());
            let deltas = PerColumn::<8>::load(decays.deltas());
            let mut products = AsyncAccumulator::new(Accumulator::ZERO);
            for n_tile in 0..N_TILES as u32 {
                products.mma_from_smem(
                    tiles.c.after(n_tile),
                    self.warp_tile,
                    tiles.b.after(n_tile),
                );
            }
            let factors = Accumulator::ZERO.map(|pair, at, _| {
                decay_between(earlier.of(pair)[at], later[pair.row_half()]) * deltas.of(pair)[at]
            });
            let factors = factors.settled();
            wait_for_mma::<0>();
            let m_values =
                products.finished().map(|pair, at, product| product * factors.get(pair)[at]);
            let rounded = match has_narrow_range::<T>() {
                true => scale_m(m_values, afresh(first, chunk), decays).round(),
                false => m_values.round().lower(first),
            };
            self.smem.m_tile::<T>(chunk).store_rows(self.warp_tile, rounded);
            proxy_fence();
        }
    }

    /// Ends the first pass by storing the segment's decay.
    ///
    /// # Safety
    /// The scratch has room for it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish(self, params: &ScanParams, work_tile: &WorkTile) {
        if let Some((segment, _)) = work_tile.segment
            && !self.smem.has_outputs
            && self.warp_tile + lane_id() == 0
        {
            let to =
                params.partial_decays.at(segment * params.head_tiles.value() + work_tile.head_tile);
            // SAFETY: the caller's duty.
            unsafe { to.store(self.segment_decay.to_bits()) }
        }
    }
}
