//! Makes each chunk's `M`, a chunk ahead of the carrier. Each warp has a strip of 16 tokens.

use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::{lane_id, sync_warp};

use super::params::ScanParams;
use super::decays::between;
use super::smem::Places;
use super::scales::scale_mixer;
use super::scheduler::{PackedWork, Span, Work};
use crate::element::Half;
use crate::tile::{Pair, Pending, PerColumn, STRIP, Sums, finish_products, has_narrow_range};

/// # Safety
/// The second of three warpgroups calls this, while the others play their parts in the same work.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Places,
    work: PackedWork,
    strip: u32,
) {
    let mut mixer = Mixer::new(room, strip);
    // SAFETY: the caller's duty.
    unsafe {
        work.for_spans(
            params,
            #[cfg_attr(gpu, inline(always))]
            |span| {
                let mut stage = 0;
                for chunk in 0..span.chunks() {
                    no_unroll();
                    if span.is_awaited(chunk, &room) {
                        sync_threads();
                    }
                    mixer.mix::<T, SLABS>(&span, chunk, stage);
                    stage = room.pipeline.after(stage);
                    sync_threads();
                    if !room.pipeline.overlaps() || chunk + 1 == span.chunks() {
                        sync_threads();
                    }
                }
            },
        );
        mixer.finish(params, &work.unpack(params));
    }
}

/// What lasts from chunk to chunk.
pub(super) struct Mixer {
    room: Places,
    strip: u32,
    /// The parity of each stage's barrier.
    phases: u32,
    /// In the first pass, the decay over all chunks so far.
    kept: f32,
}

impl Mixer {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(room: Places, strip: u32) -> Self {
        Self { room, strip, phases: 0, kept: 1.0 }
    }

    /// Waits for a chunk's bulk copies, and writes its `M`.
    ///
    /// # Safety
    /// The whole warpgroup calls this, after a barrier that shows the chunk's decays and other copies.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn mix<T: Half, const SLABS: usize>(&mut self, span: &Span, chunk: u32, stage: u32) {
        let (tiles, decays, first) =
            (self.room.stage::<T>(stage), self.room.decays(chunk), STRIP * self.strip);
        // SAFETY: the caller's duty. The carrier has finished with the `M` that this replaces.
        unsafe {
            if span.is_bulk(chunk) {
                self.room.barrier(stage).wait(self.phases >> stage & 1);
                self.phases ^= 1 << stage;
                sync_warp();
            }
            if !self.room.outputs {
                self.kept *= decays.whole();
                return;
            }
            // The carrier has no time for this test, so it is made here for the same strip of channels.
            decays.set_suspect(self.strip, tiles.x.columns(self.strip).may_be_non_finite());
            // Products keep shared memory busy, so these go first.
            let later = [0, 1]
                .map(|side| decays.logarithms().offset(4 * (first + Pair(side).row())).load_f32());
            let earlier = PerColumn::<8>::load(decays.logarithms());
            let steps = PerColumn::<8>::load(decays.steps());
            let mut products = Pending::new(Sums::ZERO);
            for slab in 0..SLABS as u32 {
                products.add_of_tiles(tiles.c.after(slab), self.strip, tiles.b.after(slab));
            }
            let factors = Sums::ZERO.map(|pair, at, _| {
                between(earlier.of(pair)[at], later[pair.side()]) * steps.of(pair)[at]
            });
            let factors = factors.settled();
            finish_products::<0>();
            let mixed =
                products.finished().map(|pair, at, product| product * factors.get(pair)[at]);
            let rounded = match has_narrow_range::<T>() {
                true => scale_mixer(mixed, afresh(first, chunk), decays).round(),
                false => mixed.round().lower(first),
            };
            self.room.mixer::<T>(chunk).set_rows(self.strip, rounded);
            proxy_fence();
        }
    }

    /// Ends the first pass by storing the segment's decay.
    ///
    /// # Safety
    /// The scratch has room for it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn finish(self, params: &ScanParams, work: &Work) {
        if let Some((segment, _)) = work.segment
            && !self.room.outputs
            && self.strip + lane_id() == 0
        {
            let to = params.partial_decays.at(segment * params.units.value() + work.unit);
            // SAFETY: the caller's duty.
            unsafe { to.store(self.kept.to_bits()) }
        }
    }
}
