//! The warpgroup that holds the state. Each warp has a strip of 16 channels.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::math::fma;
use warpweld_simt::thread::sync_threads;
use warpweld_simt::warp::sync_warp;

use super::ScanParams;
use super::room::{Room, Stage};
use super::state::{Rows, channels};
use super::work::Work;
use crate::element::Half;
use crate::ssd::silu;
use crate::ssd::states::StateType;
use crate::tile::{Halves, Pending, PerColumn, Sums, finish_products};

/// # Safety
/// The last warpgroup calls this, while the others play their parts in the same work.
#[inline(always)]
pub(super) unsafe fn run<T: Half, const SLABS: usize>(
    params: &ScanParams,
    room: Room,
    work: &Work,
    strip: u32,
) {
    let layer = &params.layer;
    // SAFETY: the caller's duty. A chunk's first barrier is where the mixer hands it over.
    unsafe {
        let mut state = starting_state::<SLABS>(params, work, strip, room.outputs);
        let skip =
            channels(work, strip).map(|at| layer.skip(work.head, at.min(layer.channels - 1)));
        work.for_spans(
            params,
            #[inline(always)]
            |span| {
                let mut stage = 0;
                for chunk in 0..span.chunks() {
                    no_unroll();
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
#[inline(always)]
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

/// A chunk that the mixer has handed over.
///
/// # Safety
/// The whole warpgroup calls each method.
struct Chunk<T> {
    room: Room,
    index: u32,
    tiles: Stage<T>,
    strip: u32,
}

impl<T: Half> Chunk<T> {
    /// What the tokens add to the state is this times `B`.
    #[inline(always)]
    unsafe fn weighted(&self, x: &Halves<T>) -> Halves<T> {
        // SAFETY: the chunk has been handed over.
        let weights = unsafe { PerColumn::<8>::load(Room::decays(self.index).weights()) };
        x.widen().map(|pair, at, x| x * weights.of(pair)[at]).round()
    }

    #[inline(always)]
    unsafe fn decayed(&self, slab: Sums) -> Sums {
        // SAFETY: the chunk has been handed over.
        let decay = unsafe { Room::decays(self.index).whole() };
        slab.map(|_, _, value| value * decay).settled()
    }

    /// Returns the state after the chunk. If the pass has outputs, it also replaces `x` by `y`.
    #[inline(always)]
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
                let (y, x) = (self.add_tokens(y.finished(), &x(), skip).finished(), x());
                self.store(y);
                x
            } else {
                x()
            };
            let weighted = self.weighted(&x);
            let mut next = state.map(|slab| Pending::new(self.decayed(slab)));
            for slab in 0..SLABS {
                next[slab].add(&weighted, self.tiles.b.after(slab as u32));
            }
            finish_products::<0>();
            next.map(|slab| slab.finished())
        }
    }

    /// The same where products are asynchronous. Those of the state go before and after `xᵀ Mᵀ`, to
    /// keep the tensor cores busy while `y` is scaled and rounded.
    #[inline(always)]
    unsafe fn carry_interleaved<const SLABS: usize>(
        &self,
        mut state: [Sums; SLABS],
        skip: [f32; 2],
    ) -> [Sums; SLABS] {
        let Self { tiles, strip, .. } = *self;
        // SAFETY: see the type.
        unsafe {
            let mut y = Pending::new(Sums::ZERO);
            // There are registers for two rounded slabs.
            for first in (0..SLABS).step_by(2) {
                if first > 0 {
                    finish_products::<0>();
                }
                let rounded = [first, (first + 1) % SLABS].map(|slab| state[slab].round());
                // Once a product is under way, the assembler would make this wait for it.
                for slab in first..SLABS.min(first + 2) {
                    state[slab] = self.decayed(state[slab]);
                }
                for slab in first..SLABS.min(first + 2) {
                    y.add_transposed(&rounded[slab % 2], tiles.c.after(slab as u32));
                }
            }
            let x = tiles.x.columns(strip);
            let (weighted, mut next) = (self.weighted(&x), state.map(Pending::new));
            next[0].add(&weighted, tiles.b);

            finish_products::<1>();
            // A large state leaves no registers to keep `x` in.
            let x = if SLABS > 2 { tiles.x.columns(strip) } else { x };
            let y = self.add_tokens(y.finished(), &x, skip);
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
    #[inline(always)]
    unsafe fn add_tokens(&self, of_state: Sums, x: &Halves<T>, skip: [f32; 2]) -> Pending {
        // SAFETY: see the type.
        unsafe {
            let kept = PerColumn::<8>::load(Room::decays(self.index).kept());
            let mut y =
                Pending::new(of_state.map(|pair, at, y| {
                    fma(y, kept.of(pair)[at], skip[pair.side()] * x.get(pair)[at])
                }));
            y.add_transposed(x, self.room.mixer(self.index));
            y
        }
    }

    /// Gates `yᵀ`, and puts it in the place of `x`.
    #[inline(always)]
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
