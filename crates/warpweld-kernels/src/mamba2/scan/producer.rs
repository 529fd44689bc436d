//! The warpgroup that loads chunks, makes their decays, and stores `y`.
//!
//! For ordinary copies, each warp has a strip of 16 tokens. Four other jobs are each a long chain of
//! dependent instructions, so the warps take them in rotation, one a turn: the bulk copies of `B` and
//! `C`; storing `y`, with the bulk copy of `x` that replaces it; a chunk's steps; and its decays.

use warpweld_simt::async_copy;
use warpweld_simt::bulk::{TensorMap, copy_tile};
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::{lane_id, sync_warp};

use super::intra_chunk::Mixer;
use super::smem::{Places, Stage};
use super::scheduler::{PackedWork, Span, Work};
use super::params::{ScanParams, has_mixer};
use crate::element::Half;
use crate::mamba2::layer::Clock;
use crate::recurrent::tensor::Heads;
use crate::tile::{STRIPS, TILE, TILE_BYTES, TURNS, Window};

/// # Safety
/// The first warpgroup calls this, while the others play their parts in the same work.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Places,
    packed: PackedWork,
    strip: u32,
) {
    // SAFETY: the caller's duty.
    unsafe {
        let work = &packed.unpack(params);
        let (clock, mut mixer) = (params.layer.clock(work.head), Mixer::new(room, strip));
        packed.for_spans(
            params,
            #[cfg_attr(gpu, inline(always))]
            |span| {
                if span.length > 0 {
                    Loader { params, room, work, strip, clock, span }.load::<T, SLABS>(&mut mixer);
                }
            },
        );
        if !has_mixer() {
            mixer.finish(params, &packed.unpack(params));
        }
    }
}

/// # Safety
/// The whole warpgroup calls each method, with chunks that the span has unless it says otherwise.
struct Loader<'a> {
    params: &'a ScanParams,
    room: Places,
    work: &'a Work,
    strip: u32,
    clock: Clock,
    span: Span,
}

impl Loader<'_> {
    /// Each turn empties a stage and starts to fill it again, while an earlier chunk is mixed.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load<T: Half, const SLABS: usize>(&self, mixer: &mut Mixer) {
        let (room, span, chunks) = (self.room, self.span, self.span.chunks());
        let (mut filling, mut mixing) = (0, 0);
        // SAFETY: see the type. A stage is drained after the barrier that ends the carrier's use of
        // it, and the warp that drains a strip also refills it.
        unsafe {
            let (mut dt, mut steps) = (self.load_dt(self.strip), [0.0; 2]);
            for next in 0..chunks + room.pipeline.stages {
                no_unroll();
                let (tiles, chunk) = (room.stage::<T>(filling), next.wrapping_sub(room.pipeline.lead()));
                let (is_bulk, has_turn) =
                    (span.is_bulk(next), self.has_turn(chunk.wrapping_add(3)));
                if room.outputs & (next >= room.pipeline.stages) & (has_turn | !is_bulk) {
                    let y = self.channels(&self.params.layer.y, next - room.pipeline.stages);
                    if is_bulk & y.is_aligned() {
                        Window { rows: TILE, ..y }
                            .drain_aligned::<T, { STRIPS * TURNS }>(tiles.x, 0);
                    } else {
                        for later in 0..opaque(if is_bulk { STRIPS as u32 } else { 1 }) {
                            no_unroll();
                            y.drain(tiles.x, self.strip ^ later);
                        }
                    }
                }
                if is_bulk & has_turn {
                    self.copy_x_in_bulk::<T>(next, filling);
                } else if is_bulk & self.has_turn(chunk) {
                    self.copy_group_in_bulk::<T, SLABS>(next, filling);
                }
                let copies = room.gated | !is_bulk;
                if copies {
                    if next < chunks {
                        self.copy(next, tiles);
                    }
                    async_copy::commit();
                }
                filling = room.pipeline.after(filling);

                if chunk < chunks {
                    if span.is_awaited(chunk, &room) {
                        if chunk == 0 {
                            steps = self.steps::<T>(self.strip, &mut dt);
                            self.write_decays(0, steps);
                        }
                        self.await_copies(chunk, room.pipeline.lead());
                        sync_threads();
                    }
                    self.write_decays(chunk + 1, steps);
                    if self.has_turn(chunk + 2) & (chunk + 2 >= STRIPS as u32) {
                        steps = self.steps::<T>(chunk + 2, &mut dt);
                    }
                    if !has_mixer() {
                        mixer.mix::<T, SLABS>(&span, chunk, mixing);
                        mixing = room.pipeline.after(mixing);
                    }
                    if copies {
                        self.await_copies(chunk + 1, room.pipeline.lead().saturating_sub(1));
                    }
                    sync_threads();
                    if !room.pipeline.overlaps() {
                        sync_threads();
                    }
                } else if chunk == chunks && room.pipeline.overlaps() {
                    sync_threads();
                }
            }
        }
    }

    /// Waits for all but this thread's latest `pending` groups, so that `chunk` can be mixed.
    #[cfg_attr(gpu, inline(always))]
    fn await_copies(&self, chunk: u32, pending: u32) {
        match pending {
            0 => async_copy::wait::<0>(),
            1 => async_copy::wait::<1>(),
            2 => async_copy::wait::<2>(),
            _ => async_copy::wait::<3>(),
        }
        if !self.span.is_bulk(chunk) {
            proxy_fence();
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn has_turn(&self, chunk: u32) -> bool {
        chunk % STRIPS as u32 == self.strip
    }

    #[cfg_attr(gpu, inline(always))]
    fn window(&self, tensor: &Heads, chunk: u32, head: u32, columns: u32) -> Window {
        tensor.window(
            self.span.start + TILE * chunk,
            head,
            self.span.length - TILE * chunk,
            columns,
        )
    }

    /// The unit's part of `x`, `y` or `z`.
    #[cfg_attr(gpu, inline(always))]
    fn channels(&self, tensor: &Heads, chunk: u32) -> Window {
        self.window(tensor, chunk, self.work.head, self.params.layer.channels)
            .right(self.work.first_channel)
    }

    /// Starts the copies that are not made in bulk.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn copy<T: Half>(&self, chunk: u32, tiles: Stage<T>) {
        let (layer, room) = (&self.params.layer, self.room);
        // SAFETY: see the type.
        unsafe {
            if room.gated {
                self.channels(&layer.z, chunk).fill(tiles.z, self.strip);
            }
            if self.span.is_bulk(chunk) {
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

    /// Only one warp calls this, which has drained the whole tile.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn copy_x_in_bulk<T: Half>(&self, chunk: u32, stage: u32) {
        let index = [self.span.start + TILE * chunk, self.work.head, self.work.first_channel];
        let (to, barrier) = (self.room.stage::<T>(stage).x.address(), self.room.barrier(stage));
        // SAFETY: see the type. The maps are the first parameters.
        unsafe {
            sync_warp();
            if lane_id() == 0 {
                copy_tile::<0>(to, &self.params.maps[0], index, barrier);
            }
            sync_warp();
        }
    }

    /// Starts the copies of `B` and `C`, and counts the bytes of `x` too. Only one warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn copy_group_in_bulk<T: Half, const SLABS: usize>(&self, chunk: u32, stage: u32) {
        const MAP: usize = size_of::<TensorMap>();
        let [_, b, c] = &self.params.maps;
        let (tiles, barrier) = (self.room.stage::<T>(stage), self.room.barrier(stage));
        let count = 1 + SLABS as u32 * (1 + u32::from(self.room.outputs));
        // SAFETY: see the type. The maps are the first parameters.
        unsafe {
            if lane_id() == 0 {
                barrier.arrive_expecting(count * TILE_BYTES);
                for slab in 0..SLABS as u32 {
                    let index = [self.span.start + TILE * chunk, self.work.group, TILE * slab];
                    copy_tile::<MAP>(tiles.b.after(slab).address(), b, index, barrier);
                    if self.room.outputs {
                        copy_tile::<{ 2 * MAP }>(tiles.c.after(slab).address(), c, index, barrier);
                    }
                }
            }
            sync_warp();
        }
    }

    /// This lane's two of any chunk. Past the span's end they repeat its last. An array would be packed
    /// into one register, which waits for the loads at once.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_dt(&self, chunk: u32) -> (u16, u16) {
        let load = |at: u32| {
            let token = (TILE * chunk + 2 * lane_id() + at).min(self.span.length - 1);
            // SAFETY: the span has that token.
            unsafe { self.params.layer.dt.at(self.span.start + token, self.work.head, 0).load() }
        };
        (load(0), load(1))
    }

    /// This lane's two steps of any chunk. It replaces `dt` by that of the warp's next turn.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn steps<T: Half>(&self, chunk: u32, dt: &mut (u16, u16)) -> [f32; 2] {
        let step = |dt: u16, at: u32| {
            let step = self.params.layer.step::<T>(self.clock, dt);
            if TILE * chunk + 2 * lane_id() + at < self.span.length { step } else { 0.0 }
        };
        let steps = [step(dt.0, 0), step(dt.1, 1)];
        // SAFETY: see the type.
        *dt = unsafe { self.load_dt(chunk + STRIPS as u32) };
        steps
    }

    /// If it is this warp's turn, writes the decays of any chunk.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn write_decays(&self, chunk: u32, steps: [f32; 2]) {
        if self.has_turn(chunk) {
            let tokens = self.span.length.saturating_sub(TILE * chunk);
            // SAFETY: the carrier is at most two chunks behind, and there are three sets.
            unsafe { self.room.decays(chunk).write(self.clock, steps, tokens) }
        }
    }
}
