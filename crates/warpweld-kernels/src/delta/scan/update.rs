//! The arithmetic that takes a consumer's state through one chunk, and computes that chunk's outputs.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::math::fma;
use warpweld_simt::warp::sync_warp;

use super::factors::{Field, Method};
use super::sequential;
use super::smem::Stage;
use crate::element::Half;
use crate::tile::{
    Accumulator, AsyncAccumulator, FragA, NonFiniteTails, PerColumn, Scale, SmemTile, TILE,
    has_narrow_range, power_of_two, wait_for_mma,
};

/// A chunk that the producer has handed over, with this consumer's tile of `V`.
///
/// # Safety
/// The whole warpgroup calls each method, between the barrier that hands the chunk over and the next barrier.
/// In that time the chunk's tiles and records are complete, and no other warpgroup writes them.
pub(super) struct Chunk<T> {
    pub tiles: Stage<T>,
    pub warp_tile: u32,
    /// The number 1, in a form that ptxas cannot see through.
    pub one: u32,
}

/// Turns `S Kᵀ` into the residuals.
#[cfg_attr(gpu, inline(always))]
fn residuals<T: Half>(predicted: Accumulator, values: &FragA<T>, c: &PerColumn<8>) -> Accumulator {
    predicted.map(|pair, at, it| fma(it, c.of(pair)[at], values.get(pair)[at]))
}

/// The scales that bring an operand's rows into the range of `T`, and their inverses. What the operand's product is
/// added to takes the same scales. `undo` has the inverses of the state's.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
unsafe fn operand_scales<T: Half>(values: &Accumulator, undo: [f32; 2]) -> ([f32; 2], [f32; 2]) {
    if !has_narrow_range::<T>() {
        return ([1.0; 2], [1.0; 2]);
    }
    // SAFETY: the whole warp calls this function, as the shuffles in `row_amax` need.
    let largest = unsafe { Accumulator::row_amax(&[*values]) };
    // However little the tokens add, the floor keeps both the scale and the scaled state below 2^76.
    let scales = [0, 1].map(|half| {
        Scale::fitting(largest[half].max((undo[half] * power_of_two(-46)).max(power_of_two(-60))))
    });
    (scales.map(|scale| scale.0), scales.map(Scale::inverse))
}

/// Decays the state's rows, so that the chunk's tokens can be added to it.
#[cfg_attr(gpu, inline(always))]
fn decayed<const K_TILES: usize>(
    state: [Accumulator; K_TILES],
    decays: [f32; 2],
) -> [AsyncAccumulator; K_TILES] {
    state.map(
        #[cfg_attr(gpu, inline(always))]
        |tile| AsyncAccumulator::new(tile.scale_rows(decays).settled()),
    )
}

/// Makes each row of the state NaN whose residuals had a tail. That tail was cut before it could reach the state.
#[cfg_attr(gpu, inline(always))]
fn spoiled<const K_TILES: usize>(
    mut state: [Accumulator; K_TILES],
    tails: Option<NonFiniteTails>,
) -> [Accumulator; K_TILES] {
    if let Some(tails) = tails {
        let factors = [0, 1].map(|half| if tails.start(half) < TILE { f32::NAN } else { 1.0 });
        for k_tile in 0..K_TILES {
            // Settling keeps this a branch.
            state[k_tile] = state[k_tile].scale_rows(factors).settled();
        }
    }
    state
}

impl<T: Half> Chunk<T> {
    /// Returns the state after the chunk. With `HAS_OUTPUTS`, this also overwrites the tile of `V` with `O`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn update<const K_TILES: usize, const HAS_OUTPUTS: bool>(
        &self,
        state: [Accumulator; K_TILES],
    ) -> [Accumulator; K_TILES] {
        let Stage { k, q, n, z, records, .. } = self.tiles;
        // SAFETY: the whole warpgroup holds the chunk, whose tiles are complete.
        unsafe {
            let method = records.method();
            if K_TILES == 2 && Method::has_one_term::<T>() {
                if method == Method::ONE_TERM {
                    return self.update_interleaved::<K_TILES, HAS_OUTPUTS, false>(state);
                } else if method == Method::TWO_TERMS {
                    return self.update_interleaved::<K_TILES, HAS_OUTPUTS, true>(state);
                }
            }
            if method == Method::SEQUENTIAL || K_TILES == 2 && Method::has_one_term::<T>() {
                return sequential::update::<T, K_TILES, HAS_OUTPUTS>(
                    self.tiles,
                    self.warp_tile,
                    state,
                );
            }
            let state_scales = Scale::of_rows::<T, K_TILES>(&state);
            let undo = state_scales.map(Scale::inverse);
            let predicted =
                self.read_state(&state, state_scales.map(|scale| scale.0), k).scale_rows(undo);
            let mut unrounded = residuals(
                predicted,
                &self.tiles.v.load_columns(self.warp_tile),
                &records.load(Field::Key),
            );
            if has_narrow_range::<T>() {
                // Infinity becomes NaN, which the scale of its row ignores.
                unrounded = self.times(Field::Residual, unrounded).map(|_, _, it| fma(it, 0.0, it));
            }
            let (scales, inverses) = operand_scales::<T>(&unrounded, undo);
            let rounded = unrounded.scale_rows(scales).round::<T>();
            let (rounded, tails) = rounded.cut_tails(HAS_OUTPUTS && rounded.may_be_non_finite());
            if HAS_OUTPUTS {
                // The largest state must be rounded again, because there are no registers to keep it in.
                let again = if K_TILES > 2 { self.one as f32 } else { 1.0 };
                let from_state = self
                    .read_state(&state, state_scales.map(|scale| scale.0 * again), q)
                    .scale_rows([undo[0] * scales[0], undo[1] * scales[1]]);
                let mut outputs = AsyncAccumulator::new(self.times(Field::Query, from_state));
                self.multiply::<false>(&mut outputs, &rounded, n);
                wait_for_mma::<0>();
                let outputs = outputs.finished().scale_rows(inverses);
                self.store(
                    if has_narrow_range::<T>() {
                        self.times(Field::Output, outputs)
                    } else {
                        outputs
                    },
                    tails,
                );
            }

            let mut updates = AsyncAccumulator::new(Accumulator::ZERO);
            self.multiply::<false>(&mut updates, &rounded, z);
            self.multiply::<false>(&mut updates, &rounded, z.after(1));
            wait_for_mma::<0>();
            let updates = self.times(Field::Weight, updates.finished().scale_rows(inverses));
            let (scales, inverses) = operand_scales::<T>(&updates, undo);
            let ([high, low], decay) =
                (updates.scale_rows(scales).split::<T>(), records.of(Field::Chunk, 0));
            let mut next = decayed(state, scales.map(|scale| scale * decay));
            for k_tile in 0..K_TILES {
                self.multiply::<false>(&mut next[k_tile], &high, k.after(k_tile as u32));
                self.multiply::<false>(&mut next[k_tile], &low, k.after(k_tile as u32));
            }
            wait_for_mma::<0>();
            let unscale = {
                #[cfg_attr(gpu, inline(always))]
                |tile: AsyncAccumulator| tile.finished().scale_rows(inverses)
            };
            spoiled(next.map(unscale), tails)
        }
    }

    /// [`Self::update`] for bf16, two tiles and `wgmma`. It keeps the tensor cores busy while each result is
    /// scaled and rounded. Unless `SPLITS`, `Z` and the updates have one term.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn update_interleaved<
        const K_TILES: usize,
        const HAS_OUTPUTS: bool,
        const SPLITS: bool,
    >(
        &self,
        state: [Accumulator; K_TILES],
    ) -> [Accumulator; K_TILES] {
        let Stage { k, q, n, z, v, records } = self.tiles;
        // SAFETY: the whole warpgroup holds the chunk, whose tiles are complete. Each accumulator is read only
        // after the `wait_for_mma` that covers it.
        unsafe {
            // MMAs keep shared memory busy, so these loads go before them.
            let (values, c) = (v.load_columns(self.warp_tile), records.load(Field::Key));
            let (first, second) = (state[0].round::<T>(), state[K_TILES - 1].round::<T>());
            let times_state = {
                #[cfg_attr(gpu, inline(always))]
                |right: SmemTile<T>| {
                    let mut product = AsyncAccumulator::product_transposed(&first, right);
                    product.mma_transposed(&second, right.after(1));
                    product
                }
            };
            let decay = {
                #[cfg_attr(gpu, inline(always))]
                || decayed(state, [records.of(Field::Chunk, 0); 2])
            };
            // The state decays while the tensor cores work. Without outputs, ptxas would wait for them first.
            let early = if HAS_OUTPUTS { None } else { Some(decay()) };
            let predicted = times_state(k);
            let from_state = if HAS_OUTPUTS { Some(times_state(q)) } else { None };
            let mut next = if let Some(next) = early { next } else { decay() };

            if HAS_OUTPUTS {
                wait_for_mma::<2>()
            } else {
                wait_for_mma::<0>()
            }
            let rounded = residuals(predicted.finished(), &values, &c).round::<T>();
            let (rounded, tails) = rounded.cut_tails(HAS_OUTPUTS && rounded.may_be_non_finite());
            let mut updates = AsyncAccumulator::product(&rounded, z);
            if SPLITS {
                updates.mma(&rounded, z.after(1));
            }

            let mut outputs = None;
            if let Some(from_state) = from_state {
                let d = records.load(Field::Query);
                if SPLITS {
                    wait_for_mma::<2>()
                } else {
                    wait_for_mma::<1>()
                }
                let mut sums = AsyncAccumulator::new(
                    from_state.finished().map(|pair, at, it| it * d.of(pair)[at]),
                );
                sums.mma(&rounded, n);
                outputs = Some(sums);
            }

            let w = records.load(Field::Weight);
            if HAS_OUTPUTS {
                wait_for_mma::<1>()
            } else {
                wait_for_mma::<0>()
            }
            let [high, low] =
                updates.finished().map(|pair, at, it| it * w.of(pair)[at]).split::<T>();
            next[0].mma(&high, k);
            next[K_TILES - 1].mma(&high, k.after(1));
            if SPLITS {
                next[0].mma(&low, k);
                next[K_TILES - 1].mma(&low, k.after(1));
            }

            if let Some(outputs) = outputs {
                if SPLITS {
                    wait_for_mma::<4>()
                } else {
                    wait_for_mma::<2>()
                }
                self.store(outputs.finished(), tails);
            }
            wait_for_mma::<0>();
            spoiled(next.map(|tile| tile.finished()), tails)
        }
    }

    /// Starts to add `left` times `right`, or times its transpose.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn multiply<const TRANSPOSED: bool>(
        &self,
        sums: &mut AsyncAccumulator,
        left: &FragA<T>,
        right: SmemTile<T>,
    ) {
        // Without `wgmma`, ptxas would start all of a chunk's products at once, and spill. It keeps loops apart.
        for zero in 0..if has_sm90a() { 1 } else { self.one } {
            if !has_sm90a() {
                no_unroll();
            }
            let right = right.after(zero);
            // SAFETY: the whole warpgroup holds the chunk, and `right` is one of its tiles.
            unsafe {
                if TRANSPOSED { sums.mma_transposed(left, right) } else { sums.mma(left, right) }
            }
        }
    }

    /// Scales and rounds the state, and multiplies it by the transpose of `K` or `Q`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn read_state<const K_TILES: usize>(
        &self,
        state: &[Accumulator; K_TILES],
        scales: [f32; 2],
        right: SmemTile<T>,
    ) -> Accumulator {
        let mut sums = AsyncAccumulator::new(Accumulator::ZERO);
        // SAFETY: the whole warpgroup holds the chunk, and the waits cover the MMAs.
        unsafe {
            for k_tile in 0..K_TILES {
                self.multiply::<true>(
                    &mut sums,
                    &state[k_tile].scale_rows(scales).round(),
                    right.after(k_tile as u32),
                );
                // This frees the registers of the rounded tile for the next.
                wait_for_mma::<0>();
            }
            sums.finished()
        }
    }

    /// Multiplies each token's column by a field of its record.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn times(&self, field: Field, values: Accumulator) -> Accumulator {
        // SAFETY: the chunk's records are complete.
        let factors = unsafe { self.tiles.records.load(field) };
        values.map(|pair, at, it| it * factors.of(pair)[at])
    }

    /// Stores `Oᵀ` over `V`, with NaN in the residuals' tails.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(&self, mut outputs: Accumulator, tails: Option<NonFiniteTails>) {
        if let Some(tails) = tails {
            outputs = tails.fill(outputs);
        }
        // SAFETY: only this warp reads or writes its 16 columns of the tile.
        unsafe {
            sync_warp();
            self.tiles.v.store_columns(self.warp_tile, outputs.round());
        }
    }
}
