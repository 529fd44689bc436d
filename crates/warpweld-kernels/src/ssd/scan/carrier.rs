//! The warpgroup that holds the state. Each warp has a strip of 16 channels.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::math::fma;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::sync_warp;

use super::ScanParams;
use super::decays::Decays;
use super::room::{Places, Stage};
use super::state::{Rows, channels};
use super::work::Work;
use crate::element::Half;
use crate::ssd::silu;
use crate::ssd::states::StateType;
use crate::tile::{Halves, Pending, PerColumn, Sums, finish_products};

/// # Safety
/// The last warpgroup calls this, while the others play their parts in the same work.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Places,
    work: &Work,
    strip: u32,
) {
    let layer = &params.layer;
    // SAFETY: the caller's duty. The barrier before a chunk is where the mixer hands it over.
    unsafe {
        let mut state = starting_state::<SLABS>(params, work, strip, room.outputs);
        let skip =
            channels(work, strip).map(|at| layer.skip(work.head, at.min(layer.channels - 1)));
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
                    sync_threads();
                    let chunk = Chunk { room, index: chunk, tiles: room.stage::<T>(stage), strip };
                    state = chunk.carry(state, skip);
                    if !room.overlaps() || chunk.index + 1 == span.chunks() {
                        sync_threads();
                    }
                    stage = room.after(stage);
                }
                let slot = work.slot_after(params, &span);
                if !slot.is_null() {
                    let element = if room.outputs { layer.states.element } else { StateType::F32 };
                    Rows::new(layer, work, afresh(strip, span.length), slot, element).store(&state);
                }
            },
        );
    }
}

/// A whole sequence starts from its slot. So does a split one's first pass, which copies the slot
/// before the second may overwrite it.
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
    let (layer, mut state) = (&params.layer, [Sums::ZERO; SLABS]);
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

/// What the tokens add to the state is this times `B`.
#[cfg_attr(gpu, inline(always))]
fn weighted<T: Half>(x: &Halves<T>, weights: PerColumn<8>) -> Halves<T> {
    x.widen().map(|pair, at, x| x * weights.of(pair)[at]).round()
}

#[cfg_attr(gpu, inline(always))]
fn decayed(slab: Sums, decay: f32) -> Sums {
    slab.map(|_, _, value| value * decay).settled()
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

    /// Returns the state after the chunk. If the pass has outputs, it also replaces `x` by `y`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn carry<const SLABS: usize>(
        &self,
        state: [Sums; SLABS],
        skip: [f32; 2],
    ) -> [Sums; SLABS] {
        // SAFETY: see the type.
        unsafe {
            if self.room.outputs && has_sm90a() {
                return self.carry_interleaved(state, skip);
            }
            // Loading `x` again costs less than the registers that would keep it.
            let x = || self.tiles.x.columns(self.strip);
            let x = if self.room.outputs {
                let mut y = Pending::new(Sums::ZERO);
                for slab in 0..SLABS {
                    y.add_transposed(&state[slab].round(), self.tiles.c.after(slab as u32));
                }
                let y = self.add_tokens(y.finished(), &x(), self.vector(Decays::kept), skip);
                let (y, x) = (y.finished(), x());
                self.store(y);
                x
            } else {
                x()
            };
            let weighted = weighted(&x, self.vector(Decays::weights));
            let decay = self.room.decays(self.index).whole();
            let mut next = state.map(|slab| Pending::new(decayed(slab, decay)));
            for slab in 0..SLABS {
                next[slab].add(&weighted, self.tiles.b.after(slab as u32));
            }
            finish_products::<0>();
            next.map(|slab| slab.finished())
        }
    }

    /// The same where products are asynchronous. Those of the state go before and after `xᵀ Mᵀ`, to
    /// keep the tensor cores busy while `y` is scaled and rounded.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn carry_interleaved<const SLABS: usize>(
        &self,
        mut state: [Sums; SLABS],
        skip: [f32; 2],
    ) -> [Sums; SLABS] {
        let Self { tiles, strip, .. } = *self;
        // SAFETY: see the type.
        unsafe {
            // Products keep shared memory busy, so loads go before them, if there are registers.
            let tokens = || (tiles.x.columns(strip), self.vector(Decays::weights));
            let decay = self.room.decays(self.index).whole();
            let early = if SLABS <= 2 { Some(tokens()) } else { None };
            let mut y = Pending::new(Sums::ZERO);
            // There are registers for two rounded slabs.
            for first in (0..SLABS).step_by(2) {
                if first > 0 {
                    finish_products::<0>();
                }
                let rounded = [first, (first + 1) % SLABS].map(|slab| state[slab].round());
                // Once a product is under way, the assembler would make this wait for it.
                for slab in first..SLABS.min(first + 2) {
                    state[slab] = decayed(state[slab], decay);
                }
                for slab in first..SLABS.min(first + 2) {
                    y.add_transposed(&rounded[slab % 2], tiles.c.after(slab as u32));
                }
            }
            let (x, weights) = if let Some(early) = early { early } else { tokens() };
            let kept = if SLABS <= 2 { Some(self.vector(Decays::kept)) } else { None };
            let (weighted, mut next) = (weighted(&x, weights), state.map(Pending::new));
            next[0].add(&weighted, tiles.b);

            finish_products::<1>();
            let (x, kept) = match kept {
                Some(kept) => (x, kept),
                None => (tiles.x.columns(strip), self.vector(Decays::kept)),
            };
            let y = self.add_tokens(y.finished(), &x, kept, skip);
            for slab in 1..SLABS {
                next[slab].add(&weighted, tiles.b.after(slab as u32));
            }
            if SLABS > 1 {
                finish_products::<1>()
            } else {
                finish_products::<0>()
            }
            self.store(y.finished());
            finish_products::<0>();
            next.map(|slab| slab.finished())
        }
    }

    /// Takes `S Cᵀ`, and starts to make it into `yᵀ`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_tokens(
        &self,
        of_state: Sums,
        x: &Halves<T>,
        kept: PerColumn<8>,
        skip: [f32; 2],
    ) -> Pending {
        // SAFETY: see the type.
        unsafe {
            let mut y =
                Pending::new(of_state.map(|pair, at, y| {
                    fma(y, kept.of(pair)[at], skip[pair.side()] * x.get(pair)[at])
                }));
            y.add_transposed(x, self.room.mixer(self.index));
            y
        }
    }

    /// Gates `yᵀ`, and puts it in the place of `x`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(&self, mut y: Sums) {
        // SAFETY: see the type. Only this warp reads or writes its columns of `x`.
        unsafe {
            if self.room.gated {
                let z = self.tiles.z.columns(self.strip);
                y = y.map(|pair, at, y| y * silu(z.get(pair)[at]));
            }
            sync_warp();
            self.tiles.x.set_columns(self.strip, y.round());
        }
    }
}
