//! The warpgroup that loads chunks, makes `M`, and stores `y`. Each warp has a strip of 16 tokens.
//!
//! `M` is a triangle, so the first two warps have time to spare. One makes the decays, and the other
//! starts the bulk copies.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::async_copy;
use warpweld_simt::bulk::{TensorMap, copy_tile};
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::{sync_threads, thread_idx_x};
use warpweld_simt::warp::{lane_id, sync_warp};
use warpweld_simt::warpgroup::sync_first;

use super::ScanParams;
use super::decays::between;
use super::room::{Room, Stage};
use super::work::{Span, Work};
use crate::element::Half;
use crate::ssd::layer::{Clock, Heads};
use crate::tile::{
    Pair, Pending, PerColumn, STRIP, STRIPS, Sums, TILE, TILE_BYTES, Window, finish_products,
};

const DECAYING_STRIP: u32 = 0;
const COPYING_STRIP: u32 = 1;
/// Chunks by which `dt` is asked for before it is loaded.
const PREFETCH: u32 = 4;

/// # Safety
/// The first warpgroup calls this, while the second runs the carrier on the same work.
#[inline(always)]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Room,
    work: &Work,
    strip: u32,
) {
    // SAFETY: the caller's duty. Other threads first wait on the barriers after a `sync_first`.
    unsafe {
        if has_sm90a() && strip == COPYING_STRIP && lane_id() == 0 {
            for stage in 0..Room::MOST_STAGES {
                Room::barrier(stage).init();
            }
        }
        let (clock, mut phases, mut kept) = (params.layer.clock(work.head), 0, 1.0);
        work.for_spans(
            params,
            #[inline(always)]
            |span| {
                if span.length > 0 {
                    kept = Feeder { params, room, work, strip, clock, span }
                        .feed::<T, SLABS>(&mut phases);
                }
            },
        );
        if let Some((segment, _)) = work.segment
            && !room.outputs
            && thread_idx_x() == 0
        {
            params
                .partial_decays
                .at(segment * params.units.value() + work.unit)
                .store(kept.to_bits());
        }
    }
}

/// # Safety
/// The whole warpgroup calls each method, with chunks that the span has unless it says otherwise.
struct Feeder<'a> {
    params: &'a ScanParams,
    room: Room,
    work: &'a Work,
    strip: u32,
    clock: Clock,
    span: Span,
}

impl Feeder<'_> {
    /// Each turn empties a stage, starts to fill it again, and hands over an earlier chunk. `phases`
    /// has the parity of each stage's barrier. The first pass returns the decay over the span.
    #[inline(always)]
    unsafe fn feed<T: Half, const SLABS: usize>(&self, phases: &mut u32) -> f32 {
        let (room, chunks) = (self.room, self.span.chunks());
        // The carrier has one stage, and another has the chunk that is handed over.
        let ahead = room.stages.saturating_sub(2);
        let (mut filling, mut mixing, mut kept) = (0, 0, 1.0);
        // SAFETY: see the type. A stage is drained after the barrier that ends the carrier's use of
        // it, and the same thread refills each cell, or else a `sync_first` comes between.
        unsafe {
            let mut dt = [0, 1].map(|chunk| self.load_dt(chunk));
            for next in 0..chunks + room.stages {
                no_unroll();
                let tiles = room.stage::<T>(filling);
                if room.outputs && next >= room.stages {
                    self.channels(&self.params.layer.y, next - room.stages)
                        .drain(tiles.x, self.strip);
                }
                if next < chunks {
                    self.copy(next, tiles);
                }
                async_copy::commit();
                let chunk = next.wrapping_sub(ahead);
                if room.gated || !self.is_bulk(chunk) {
                    wait_for_copies(ahead);
                }
                if chunk < chunks && !self.is_bulk(chunk) {
                    proxy_fence();
                }
                sync_first();
                let stage = filling;
                filling = room.after(filling);
                // Where the copies can wait, they start while the tensor cores are at work.
                let can_wait = room.outputs && ahead > 0 && chunk < chunks;
                if !can_wait {
                    self.copy_in_bulk::<T, SLABS>(next, stage);
                }
                if chunk == 0 || !room.outputs && chunk < chunks {
                    self.make_decays::<T>(chunk, dt[0]);
                    dt = [dt[1], self.load_dt(chunk + 2)];
                    if room.outputs {
                        sync_first();
                    }
                }

                if chunk < chunks {
                    if self.is_bulk(chunk) {
                        Room::barrier(mixing).wait(*phases >> mixing & 1);
                        *phases ^= 1 << mixing;
                        sync_warp();
                    }
                    if room.outputs {
                        let products = self.start_products::<T, SLABS>(room.stage(mixing));
                        if can_wait {
                            self.copy_in_bulk::<T, SLABS>(next, stage);
                        }
                        self.make_decays::<T>(chunk + 1, dt[0]);
                        self.mix::<T>(chunk, products);
                        // The fence in `mix` would wait for these loads.
                        dt = [dt[1], self.load_dt(chunk + 3)];
                    }
                    mixing = room.after(mixing);
                    sync_threads();
                    if !room.outputs {
                        kept *= Room::decays(chunk).whole();
                    }
                    if !room.overlaps() {
                        sync_threads();
                    }
                } else if chunk == chunks && room.overlaps() {
                    sync_threads();
                }
            }
        }
        kept
    }

    /// A bulk copy takes all 64 tokens, and those past the span's end might hold NaN. It is false of
    /// chunks that the span does not have.
    #[inline(always)]
    fn is_bulk(&self, chunk: u32) -> bool {
        has_sm90a() && self.params.bulk != 0 && chunk < self.span.length / TILE
    }

    #[inline(always)]
    fn window(&self, tensor: &Heads, chunk: u32, head: u32, columns: u32) -> Window {
        tensor.window(
            self.span.start + TILE * chunk,
            head,
            self.span.length - TILE * chunk,
            columns,
        )
    }

    /// The unit's part of `x`, `y` or `z`.
    #[inline(always)]
    fn channels(&self, tensor: &Heads, chunk: u32) -> Window {
        self.window(tensor, chunk, self.work.head, self.params.layer.channels)
            .right(self.work.first_channel)
    }

    /// Starts the copies that are not made in bulk.
    #[inline(always)]
    unsafe fn copy<T: Half>(&self, chunk: u32, tiles: Stage<T>) {
        let (layer, room) = (&self.params.layer, self.room);
        // SAFETY: see the type.
        unsafe {
            if room.gated {
                self.channels(&layer.z, chunk).fill(tiles.z, self.strip);
            }
            if self.is_bulk(chunk) {
                return;
            }
            self.channels(&layer.x, chunk).fill(tiles.x, self.strip);
            let [b, c] = [&layer.b, &layer.c]
                .map(|it| self.window(it, chunk, self.work.group, layer.state_size));
            for slab in 0..opaque(room.slabs) {
                no_unroll();
                b.right(TILE * slab).fill(tiles.b.after(slab), self.strip);
                if room.outputs {
                    c.right(TILE * slab).fill(tiles.c.after(slab), self.strip);
                }
            }
        }
    }

    /// Starts the other copies of any chunk.
    #[inline(always)]
    unsafe fn copy_in_bulk<T: Half, const SLABS: usize>(&self, chunk: u32, stage: u32) {
        const MAP: usize = size_of::<TensorMap>();
        let (&Work { head, group, first_channel, .. }, [x, b, c]) = (self.work, &self.params.maps);
        let (tiles, barrier) = (self.room.stage::<T>(stage), Room::barrier(stage));
        let (token, count) =
            (self.span.start + TILE * chunk, 1 + SLABS as u32 * (1 + u32::from(self.room.outputs)));
        // SAFETY: see the type. The maps are the first parameters.
        unsafe {
            if self.strip != COPYING_STRIP || !self.is_bulk(chunk) {
                return;
            }
            if lane_id() == 0 {
                barrier.arrive_expecting(count * TILE_BYTES);
                copy_tile::<0>(tiles.x.address(), x, [token, head, first_channel], barrier);
                for slab in 0..SLABS as u32 {
                    let index = [token, group, TILE * slab];
                    copy_tile::<MAP>(tiles.b.after(slab).address(), b, index, barrier);
                    if self.room.outputs {
                        copy_tile::<{ 2 * MAP }>(tiles.c.after(slab).address(), c, index, barrier);
                    }
                }
            }
            sync_warp();
        }
    }

    /// This lane's two of any chunk, in the warp that needs them. Past the span's end they repeat its
    /// last.
    #[inline(always)]
    unsafe fn load_dt(&self, chunk: u32) -> [u16; 2] {
        if self.strip != DECAYING_STRIP {
            return [0; 2];
        }
        let dt = |chunk: u32, at: u32| {
            let token = (TILE * chunk + 2 * lane_id() + at).min(self.span.length - 1);
            self.params.layer.dt.at(self.span.start + token, self.work.head, 0)
        };
        // SAFETY: the span has those tokens.
        [0, 1].map(|at| unsafe {
            dt(chunk + PREFETCH, at).prefetch();
            dt(chunk, at).load()
        })
    }

    /// Writes the decays of any chunk.
    #[inline(always)]
    unsafe fn make_decays<T: Half>(&self, chunk: u32, dt: [u16; 2]) {
        if self.strip != DECAYING_STRIP {
            return;
        }
        let steps = [0, 1].map(|at| {
            let step = self.params.layer.step::<T>(self.clock, dt[at as usize]);
            if TILE * chunk + 2 * lane_id() + at < self.span.length { step } else { 0.0 }
        });
        // SAFETY: the carrier is at most two chunks behind, and there are three sets.
        unsafe { Room::decays(chunk).write(self.clock.a, steps) }
    }

    /// Starts `C Bᵀ` of a chunk that has landed.
    #[inline(always)]
    unsafe fn start_products<T: Half, const SLABS: usize>(&self, tiles: Stage<T>) -> Pending {
        let mut products = Pending::new(Sums::ZERO);
        for slab in 0..SLABS as u32 {
            // SAFETY: see the type.
            unsafe {
                products.add_transposed(&tiles.c.after(slab).rows(self.strip), tiles.b.after(slab))
            }
        }
        products
    }

    /// Writes a chunk's `M`.
    #[inline(always)]
    unsafe fn mix<T: Half>(&self, chunk: u32, products: Pending) {
        let (decays, first) = (Room::decays(chunk), STRIP * self.strip);
        // SAFETY: see the type. The chunk's decays were written before the last barrier.
        unsafe {
            let later = [0, 1]
                .map(|side| decays.logarithms().offset(4 * (first + Pair(side).row())).load_f32());
            let earlier = PerColumn::<8>::load(decays.logarithms());
            let steps = PerColumn::<8>::load(decays.steps());
            let mut factors = Sums::ZERO;
            for square in 0..STRIPS {
                if square as u32 <= self.strip {
                    factors.set_square(square, |pair, at| {
                        between(earlier.of(pair)[at], later[pair.side()]) * steps.of(pair)[at]
                    });
                }
            }
            finish_products::<0>();
            let mixer =
                products.finished().map(|pair, at, product| product * factors.get(pair)[at]);
            self.room.mixer::<T>(chunk).set_rows(self.strip, mixer.round().lower(first));
            proxy_fence();
        }
    }
}

/// Waits for all but this thread's latest `pending` groups.
#[inline(always)]
fn wait_for_copies(pending: u32) {
    match pending {
        0 => async_copy::wait::<0>(),
        1 => async_copy::wait::<1>(),
        2 => async_copy::wait::<2>(),
        _ => async_copy::wait::<3>(),
    }
}
