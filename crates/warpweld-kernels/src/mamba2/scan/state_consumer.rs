//! The warpgroup that holds the state. Each warp has a strip of 16 channels.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::math::fma;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::sync_warp;

use super::params::ScanParams;
use super::decays::Decays;
use super::smem::{Places, Stage};
use super::scales::{Scales, weighted};
use super::state_rows::{Rows, channels, digest};
use super::scheduler::{PackedWork, Work};
use crate::element::Half;
use crate::recurrent::math::silu;
use crate::recurrent::states::StateType;
use crate::tile::{Halves, Pending, PerColumn, Scale, Sums, finish_products, has_narrow_range};

/// # Safety
/// The last warpgroup calls this, while the others play their parts in the same work.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Places,
    packed: PackedWork,
    strip: u32,
) {
    let layer = &params.layer;
    // SAFETY: the caller's duty. The barrier before a chunk is where the mixer hands it over.
    unsafe {
        let work = &packed.unpack(params);
        let mut state = starting_state::<SLABS>(params, work, strip, room.outputs);
        let skip =
            channels(work, strip).map(|at| layer.skip(work.head, at.min(layer.channels - 1)));
        packed.for_spans(
            params,
            #[cfg_attr(gpu, inline(always))]
            |span| {
                let (mut stage, mut scales) = (0, [Scale::ONE; 2]);
                for chunk in 0..span.chunks() {
                    no_unroll();
                    if span.is_awaited(chunk, &room) {
                        sync_threads();
                    }
                    sync_threads();
                    let chunk = Chunk { room, index: chunk, tiles: room.stage::<T>(stage), strip };
                    (state, scales) = chunk.carry(state, scales, skip);
                    if !room.pipeline.overlaps() || chunk.index + 1 == span.chunks() {
                        sync_threads();
                    }
                    stage = room.pipeline.after(stage);
                }
                for slab in 0..SLABS {
                    state[slab] = state[slab].times_rows(scales.map(Scale::inverse));
                }
                let work = &packed.unpack(params);
                let slot = work.slot_after(params, &span);
                if !slot.is_null() {
                    let element = if room.outputs { layer.states.element } else { StateType::F32 };
                    Rows::new(layer, work, afresh(strip, span.length), slot, element).store(
                        &state,
                        #[cfg_attr(gpu, inline(always))]
                        || digest(layer, work, &span, &state),
                    );
                }
            },
        );
    }
}

/// A whole sequence starts from its slot. So does a split one's first pass, which copies the slot
/// before the second may overwrite it. A failed one starts from NaN, which reaches all its results.
///
/// # Safety
/// The first pass has finished, if this is the second.
#[cfg_attr(gpu, inline(always))]
unsafe fn starting_state<const SLABS: usize>(
    params: &ScanParams,
    work: &Work,
    strip: u32,
    outputs: bool,
) -> [Sums; SLABS] {
    let (layer, first) = (&params.layer, if work.sequence.failed { f32::NAN } else { 0.0 });
    let mut state = [Sums::ZERO.map(|_, _, _| first); SLABS];
    let slot = layer.states.initial.slot(work.sequence.read_slot);
    let (segment, place) = work.segment.unwrap_or((0, 0));
    let partial = outputs && work.segment.is_some();
    let has_slot = place == 0 && !slot.is_null();
    let end = segment + u32::from(partial || has_slot);
    for segment in if partial { segment - place } else { segment }..end {
        no_unroll();
        // SAFETY: the caller's duty.
        unsafe {
            let (slot, element, decay) = if partial {
                let decay = params.partial_decays.at(segment * params.units.value() + work.unit);
                (params.partial_states.slot(segment), StateType::F32, f32::from_bits(decay.load()))
            } else {
                (slot, layer.states.element, 0.0)
            };
            Rows::new(layer, work, strip, slot, element).add_to(&mut state, decay);
        }
    }
    state
}

/// Scales the rows, and rounds them.
#[cfg_attr(gpu, inline(always))]
fn operand<T: Half>(values: Sums, scales: [Scale; 2]) -> Halves<T> {
    values.times_rows(scales.map(|scale| scale.0)).round()
}

/// A slab of the state, ready to have the chunk's tokens added.
#[cfg_attr(gpu, inline(always))]
fn decayed(slab: Sums, scales: Scales) -> Sums {
    slab.times_rows(scales.decay).settled()
}

/// A chunk that the mixer has handed over.
///
/// # Safety
/// The whole warpgroup calls each method.
struct Chunk<T> {
    room: Places,
    index: u32,
    tiles: Stage<T>,
    strip: u32,
}

impl<T: Half> Chunk<T> {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn vector(&self, which: fn(Decays) -> SharedPtr) -> PerColumn<8> {
        // SAFETY: the chunk has been handed over.
        unsafe { PerColumn::load(which(self.room.decays(self.index))) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn is_suspect(&self) -> bool {
        // SAFETY: the chunk has been handed over.
        unsafe { self.room.decays(self.index).is_suspect(self.strip) }
    }

    /// The factor of `S Cᵀ` in each token's sums.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn kept(&self) -> PerColumn<8> {
        // SAFETY: see the type.
        unsafe {
            if has_narrow_range::<T>() {
                self.vector(Decays::scaled_kept)
            } else {
                self.vector(Decays::kept)
            }
        }
    }

    /// Returns the state after the chunk, and its scales. If the pass has outputs, it also replaces `x`
    /// by `y`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn carry<const SLABS: usize>(
        &self,
        state: [Sums; SLABS],
        carried: [Scale; 2],
        skip: [f32; 2],
    ) -> ([Sums; SLABS], [Scale; 2]) {
        // SAFETY: see the type.
        unsafe {
            if self.room.outputs && has_sm90a() {
                return self.carry_interleaved(state, carried, skip);
            }
            // Loading `x` again costs less than the registers that would keep it.
            let x = || self.tiles.x.columns(self.strip);
            let decay = self.room.decays(self.index).whole();
            let scales = Scales::new(
                (&state, carried),
                decay,
                #[cfg_attr(gpu, inline(always))]
                || (x(), self.vector(Decays::weights)),
            );
            let x = if self.room.outputs {
                let mut y = Pending::new(Sums::ZERO);
                for slab in 0..SLABS {
                    let rounded = operand(state[slab], scales.state);
                    y.add_transposed(&rounded, self.tiles.c.after(slab as u32));
                }
                let (y, tokens) = (y.finished().times_rows(scales.of_product), x());
                let y = self.add_tokens(y, (tokens, self.is_suspect()), self.kept(), skip);
                let (y, x) = (y.finished(), x());
                self.store(y, skip);
                x
            } else {
                x()
            };
            let weighted = operand(weighted(&x, self.vector(Decays::weights)), scales.update);
            let mut next = state.map(
                #[cfg_attr(gpu, inline(always))]
                |slab| Pending::new(decayed(slab, scales)),
            );
            for slab in 0..SLABS {
                next[slab].add(&weighted, self.tiles.b.after(slab as u32));
            }
            finish_products::<0>();
            (next.map(|slab| slab.finished()), scales.update)
        }
    }

    /// The same where products are asynchronous. Those of the state go before and after `xᵀ Mᵀ`, to
    /// keep the tensor cores busy while `y` is scaled and rounded.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn carry_interleaved<const SLABS: usize>(
        &self,
        mut state: [Sums; SLABS],
        carried: [Scale; 2],
        skip: [f32; 2],
    ) -> ([Sums; SLABS], [Scale; 2]) {
        let Self { tiles, strip, .. } = *self;
        // SAFETY: see the type.
        unsafe {
            // Products keep shared memory busy, so loads go before them, if there are registers.
            let tokens = || (tiles.x.columns(strip), self.vector(Decays::weights));
            let decay = self.room.decays(self.index).whole();
            let is_suspect = self.is_suspect();
            let early = if SLABS <= 2 { Some(tokens()) } else { None };
            let scales = Scales::new(
                (&state, carried),
                decay,
                #[cfg_attr(gpu, inline(always))]
                || if let Some(early) = early { early } else { tokens() },
            );
            let mut y = Pending::new(Sums::ZERO);
            // There are registers for two rounded slabs.
            for first in (0..SLABS).step_by(2) {
                if first > 0 {
                    finish_products::<0>();
                }
                let rounded = [first, (first + 1) % SLABS].map(
                    #[cfg_attr(gpu, inline(always))]
                    |slab| operand(state[slab], scales.state),
                );
                // Once a product is under way, the assembler would make this wait for it.
                for slab in first..SLABS.min(first + 2) {
                    state[slab] = decayed(state[slab], scales);
                }
                for slab in first..SLABS.min(first + 2) {
                    y.add_transposed(&rounded[slab % 2], tiles.c.after(slab as u32));
                }
            }
            let (x, weights) = if let Some(early) = early { early } else { tokens() };
            let kept = if SLABS <= 2 { Some(self.kept()) } else { None };
            let weighted = operand(weighted(&x, weights), scales.update);
            let mut next = state.map(Pending::new);
            next[0].add(&weighted, tiles.b);

            finish_products::<1>();
            let (x, kept) = match kept {
                Some(kept) => (x, kept),
                None => (tiles.x.columns(strip), self.kept()),
            };
            let y = y.finished().times_rows(scales.of_product);
            let y = self.add_tokens(y, (x, is_suspect), kept, skip);
            for slab in 1..SLABS {
                next[slab].add(&weighted, tiles.b.after(slab as u32));
            }
            if SLABS > 1 {
                finish_products::<1>()
            } else {
                finish_products::<0>()
            }
            self.store(y.finished(), skip);
            finish_products::<0>();
            (next.map(|slab| slab.finished()), scales.update)
        }
    }

    /// Takes `S Cᵀ`, and starts to make it into `yᵀ`. `is_suspect` is true if `x` may not be finite.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_tokens(
        &self,
        of_state: Sums,
        (mut x, is_suspect): (Halves<T>, bool),
        kept: PerColumn<8>,
        skip: [f32; 2],
    ) -> Pending {
        // SAFETY: see the type.
        unsafe {
            let mut y = of_state.map(|pair, at, y| match has_narrow_range::<T>() {
                // These sums are scaled as `M` is, so `D x` waits until they are scaled back.
                true => y * kept.of(pair)[at],
                false => fma(y, kept.of(pair)[at], skip[pair.side()] * x.get(pair)[at]),
            });
            if is_suspect {
                // Times the zeros of `M`, a NaN or an infinity would reach earlier tokens. So it stays
                // out of the product, and the channel's outputs are made NaN from that token on.
                let tails = x.non_finite_tails();
                y = y.map(|pair, at, y| if tails.contain(pair, at) { f32::NAN } else { y });
                x = x.without(tails);
            }
            let mut y = Pending::new(y);
            y.add_transposed(&x, self.room.mixer(self.index));
            y
        }
    }

    /// Finishes and gates `yᵀ`, and puts it in the place of `x`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(&self, mut y: Sums, skip: [f32; 2]) {
        // SAFETY: see the type. Only this warp reads or writes its columns of `x`.
        unsafe {
            if has_narrow_range::<T>() {
                let inverses = self.vector(Decays::inverse_scales);
                let x = self.tiles.x.columns(self.strip);
                y = y.map(|pair, at, y| {
                    fma(y, inverses.of(pair)[at], skip[pair.side()] * x.get(pair)[at])
                });
            }
            if self.room.gated {
                let z = self.tiles.z.columns(self.strip);
                y = y.map(|pair, at, y| y * silu(z.get(pair)[at]));
            }
            sync_warp();
            self.tiles.x.set_columns(self.strip, y.round());
        }
    }
}
