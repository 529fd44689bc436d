//! Computes a pack of the weighted sum of a token's experts.

use core::array::from_fn;

use bytemuck::Zeroable;
use warpweld_simt::hint;
use warpweld_simt::math::fma;
use warpweld_simt::warp::{lane_id, warp_shuffle_idx};

use super::experts::Experts;
use super::table::Entry;
use crate::activation::sigmoid;
use crate::element::{Element, Floats, PACK};
use crate::fused::{Producer, Shape};
use crate::matrix::{Matrix, PackCoord};

/// The choices whose rows a thread loads all at once. Few models have more.
const FIRST_BATCH: usize = 10;
/// Further choices go in batches of this many, because the sum then takes registers too. The arithmetic of
/// the first batch also stops after a multiple of this many.
const BATCH: usize = 4;
/// The index of a choice that is passed over.
const SKIPPED: u32 = u32::MAX;

/// Produces `factor * (the sum of weight * row) + gate * shared`.
///
/// With `BY_WARPS`, a pack takes two rounds of loads. In the first, each lane loads one choice for its whole
/// warp. In the second, each lane loads its pack of all chosen rows. All lanes of a warp must then call each
/// phase together, for one row of whole, aligned packs. Otherwise each thread takes one choice at a time.
pub(crate) struct Finalize<'a, const BY_WARPS: bool> {
    pub experts: &'a Experts,
    /// The shared expert's output, if it is given.
    pub shared: Matrix,
    pub shape: &'a Shape,
}

/// The first round of a pack's loads.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(crate) struct Routing<T: Element> {
    row: u32,
    pack: u32,
    choice: Choice,
    gate: Entry,
    shared: T::Pack,
}

/// One of a token's experts.
#[derive(Clone, Copy, Zeroable)]
struct Choice {
    index: Entry,
    weight: Entry,
}

impl<T: Element, const BY_WARPS: bool> Producer<T> for Finalize<'_, BY_WARPS> {
    type Loaded = Routing<T>;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> Routing<T> {
        let (experts, token) = (self.experts, self.experts.first_token + at.row);
        // SAFETY: the previous kernel has finished, and every operand that is given has this token.
        unsafe {
            Routing {
                row: at.row,
                pack: at.pack,
                choice: self.load_choice(token, 0),
                gate: experts.gate.load(experts.gate_type, [token, 0], 1f32.to_bits()),
                shared: self.shared.load_if_given::<T>(at),
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [Routing<T>; N]) -> [T::Pack; N] {
        let (experts, mut packs) = (self.experts, [T::Pack::zeroed(); N]);
        for i in 0..N {
            // Widening the gate first frees a register for the rows.
            let gate = hint::settle(loaded[i].gate.widen(experts.gate_type));
            // SAFETY: `load` has been called for this pack, under the same conditions.
            let (routed, shared) =
                (unsafe { self.routed_sum(&loaded[i]) }, T::widen(loaded[i].shared));
            let gate = if experts.gate_has_logits != 0 { sigmoid(gate) } else { gate };
            packs[i] = T::round(from_fn(|i| fma(gate, shared[i], routed[i] * experts.factor)));
        }
        packs
    }
}

impl<const BY_WARPS: bool> Finalize<'_, BY_WARPS> {
    ///
    /// # Safety
    /// The previous kernel has finished, and the token exists.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_choice(&self, token: u32, first: u32) -> Choice {
        // The lane's offsets in the tables would otherwise be hoisted, and take registers from the rows.
        let lane = if BY_WARPS { hint::afresh(lane_id(), token) } else { 0 };
        let (experts, choice) = (self.experts, first + lane);
        if choice >= experts.top_k {
            return Choice { index: Entry::of_word(SKIPPED), weight: Entry::zeroed() };
        }
        let (at, consecutive) =
            ([token, choice], token.wrapping_mul(experts.top_k).wrapping_add(choice));
        // SAFETY: the tables that are given have an entry for each choice of each token.
        unsafe {
            Choice {
                index: experts.indices.load(experts.index_type, at, consecutive),
                weight: experts.weights.load(experts.weight_type, at, 1f32.to_bits()),
            }
        }
    }

    /// The weight of a choice. One that has no row multiplies +0, so -0 leaves the sum as it is, and NaN
    /// marks a bad index.
    ///
    /// # Safety
    /// The choice is one of this token's.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn weight(&self, token: u32, index: u32, given: f32) -> f32 {
        let experts = self.experts;
        if (index >= experts.rows) & (index != SKIPPED) {
            core::hint::cold_path();
            // SAFETY: only a table of indices can hold a bad one, and with it `bad_index` is live. One store
            // keeps the two numbers together.
            unsafe {
                experts.bad_index.store_relaxed_sys(u64::from(index) << 32 | u64::from(token + 1))
            };
            return f32::NAN;
        }
        if index == SKIPPED { -0.0 } else { given }
    }

    /// The value of the thread that holds choice `i` of the batch.
    ///
    /// # Safety
    /// With `BY_WARPS`, the whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn of_choice(i: usize, value: u32) -> u32 {
        // SAFETY: the whole warp is here, and a batch has fewer choices than a warp has lanes.
        if BY_WARPS { unsafe { warp_shuffle_idx(value, i as u32) } } else { value }
    }

    /// Sums a pack of the chosen rows, in the order of the choices.
    ///
    /// # Safety
    /// The conditions of [`Producer::load`] hold for the pack. With `BY_WARPS`, the whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn routed_sum<T: Element>(&self, routing: &Routing<T>) -> Floats {
        let (experts, at) = (self.experts, self.shape.coord(routing.row, routing.pack, BY_WARPS));
        let (mut sum, mut choice, mut first) = ([0.0; PACK], routing.choice, 0);
        // SAFETY: each batch gets the choices from `first` on. All lanes have the same `top_k`, so they take
        // the same batches.
        unsafe {
            if BY_WARPS && experts.top_k > 0 {
                sum = self.add_batch::<T, FIRST_BATCH>(at, (first, choice), sum);
                first += FIRST_BATCH as u32;
            }
            while first < experts.top_k {
                hint::no_unroll();
                if BY_WARPS || first > 0 {
                    choice = self.load_choice(experts.first_token + at.row, first);
                }
                if BY_WARPS {
                    sum = self.add_batch::<T, BATCH>(at, (first, choice), sum);
                } else {
                    sum = self.add_batch::<T, 1>(at, (first, choice), sum);
                }
                first += if BY_WARPS { BATCH as u32 } else { 1 };
            }
        }
        sum
    }

    /// Adds to `sum` a pack of the rows of `N` choices from `first` on.
    ///
    /// # Safety
    /// The conditions of [`Self::routed_sum`] hold, and [`Self::load_choice`] gave `choice` for `first`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_batch<T: Element, const N: usize>(
        &self,
        at: PackCoord,
        (first, choice): (u32, Choice),
        mut sum: Floats,
    ) -> Floats {
        let (experts, index) = (self.experts, choice.index.index());
        let weight = hint::settle(choice.weight.widen(experts.weight_type));
        // With the pack's offset in the base, a row's address is one multiply-add.
        let base = hint::opaque_address(experts.outputs.cast::<T::Pack>().at(at.pack).cast());
        let outputs = Matrix { base, row_bytes: hint::opaque(experts.row_bytes).into() };
        let (rows, mut packs) = (if at.exists { experts.rows } else { 0 }, [T::Pack::zeroed(); N]);
        // SAFETY: only rows that the outputs have are loaded, and the lanes reach each shuffle together.
        unsafe {
            for i in 0..N {
                let row = Self::of_choice(i, index);
                packs[i] = outputs.load::<T>(PackCoord {
                    row,
                    pack: 0,
                    constant: 0,
                    exists: row < rows,
                    ..at
                });
            }
            let weight = self.weight(experts.first_token + at.row, index, weight).to_bits();
            for i in 0..N {
                if i > 0 && i % BATCH == 0 && experts.top_k - first <= i as u32 {
                    break;
                }
                let (weight, row) =
                    (f32::from_bits(Self::of_choice(i, weight)), T::widen(packs[i]));
                sum = from_fn(|i| fma(weight, row[i], sum[i]));
            }
        }
        sum
    }
}
