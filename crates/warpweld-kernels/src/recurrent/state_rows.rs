//! Loads a warp's 16 rows of the state from a slot, and stores them to one.

use bytemuck::cast;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque, settle};
use warpweld_simt::math::{fma, max_magnitude_or_nan};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_shuffle_idx, warp_shuffle_xor};

use super::dither::{Digest, Dither};
use super::eight_bits::RowScale;
use super::scheduler::lane_afresh;
use super::states::{Slot, StateType};
use super::tensor::HeadTensor;
use crate::tile::{Accumulator, Pair, TILE, WARP_ROWS};

/// The channel of each of a lane's two rows. It may be past the head's last channel.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn channels(first_channel: u32, warp_tile: u32) -> [u32; 2] {
    [0, 1].map(|row_half| first_channel + WARP_ROWS * warp_tile + Pair(row_half).row())
}

/// Hashes what seeds the stochastic rounding after a span: the state, and the last token's row in two
/// operands of `columns` elements. Those vary from call to call even while the state hardly does. `last`
/// is `None` if the sequence has had no token yet.
///
/// # Safety
/// Both operands are readable for that token and group.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn digest<const N_TILES: usize>(
    operands: [&HeadTensor; 2],
    columns: u32,
    group: u32,
    last: Option<u32>,
    state: &[Accumulator; N_TILES],
) -> Digest {
    let mut digest = Digest::default();
    for n_tile in 0..N_TILES {
        for pair in Pair::all() {
            digest = digest.with(state[n_tile].get(pair).map(f32::to_bits));
        }
    }
    let Some(last) = last else { return digest };
    let mut column = lane_afresh(last);
    for _ in 0..columns.div_ceil(WARP_SIZE) {
        no_unroll();
        let at = column.min(columns - 1);
        // SAFETY: the sequence has token `last`, and `at` is clamped to its row.
        let [b, c] = operands.map(|it| unsafe { it.at(last, group, at).load() });
        digest = digest.with([u32::from(b) << 16 | u32::from(c)]);
        column += WARP_SIZE;
    }
    digest
}

/// How a head's state lies in a slot. It has a row for each channel.
#[derive(Clone, Copy)]
pub(crate) struct StateShape {
    pub rows: u32,
    pub columns: u32,
    /// Whether the slot holds the state column by column.
    pub is_transposed: bool,
}

/// Where a lane's two rows lie in one slot.
pub(crate) struct StateRows {
    /// The address of the lane's first pair in each row.
    addresses: [DevPtr<u8>; 2],
    /// For a state of 8 bits, the address of the upper row's scale.
    scale: DevPtr<f32>,
    /// The index among the state's elements of the first pair in the upper row.
    index: u32,
    /// Whether the head has each of the two rows.
    exist: [bool; 2],
    shape: StateShape,
    element: StateType,
}

impl StateRows {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(
        shape: StateShape,
        head: u32,
        channels: [u32; 2],
        slot: Slot,
        element: StateType,
    ) -> Self {
        let index = |channel: u32| (head * shape.rows + channel) * shape.columns + Pair(0).column();
        let bytes = if element.has_8_bits() { 1 } else { element.bytes() };
        let position = |channel: u32| match shape.is_transposed {
            true => {
                (head * shape.columns + Pair(0).column() + channel % 2) * shape.rows
                    + (channel & !1)
            }
            false => index(channel),
        };
        let address =
            |channel| slot.elements.offset(u64::from(position(channel)) * u64::from(bytes));
        Self {
            addresses: channels.map(address),
            scale: slot.scales.at(head * shape.rows + channels[0]),
            index: index(channels[0]),
            exist: channels.map(|channel| channel < shape.rows),
            shape,
            element,
        }
    }

    /// Visits those of the lane's pairs in one N tile that the state has, each with its address.
    #[cfg_attr(gpu, inline(always))]
    fn for_each_pair<U>(&self, n_tile: usize, mut visit: impl FnMut(Pair, DevPtr<U>)) {
        let step = if self.shape.is_transposed { opaque(self.shape.rows) } else { 1 };
        for row_half in 0..2 {
            let columns = opaque(if self.exist[row_half] { self.shape.columns } else { 0 });
            for pair in (0..8).map(|pack| Pair(2 * pack + row_half)) {
                let column = TILE * n_tile as u32 + pair.pack_column();
                if column < columns {
                    visit(pair, self.addresses[row_half].cast::<U>().at(column / 2 * step));
                }
            }
        }
    }

    /// Converts one N tile's pairs between the order of the registers and that of the slot, either way. In a
    /// transposed slot a pair lies across two rows, so the lanes of those rows swap one element of each pair.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn reordered(&self, mut pairs: [[f32; 2]; 16]) -> [[f32; 2]; 16] {
        if self.shape.is_transposed {
            let is_odd = Pair(0).row() % 2 == 1;
            for pair in 0..16 {
                let [first, second] = pairs[pair];
                // SAFETY: the whole warp takes this branch together.
                let other = unsafe { warp_shuffle_xor(if is_odd { first } else { second }, 4) };
                pairs[pair] = if is_odd { [other, second] } else { [first, other] };
            }
        }
        pairs
    }

    /// [`Self::reordered`] for pairs of elements of 16 or 8 `BITS`. Only the low half of a word of codes counts.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn reordered_bits<const BITS: u32>(&self, mut pairs: [u32; 16]) -> [u32; 16] {
        if self.shape.is_transposed {
            let (is_odd, first) = (Pair(0).row() % 2 == 1, (1 << BITS) - 1);
            for pair in 0..16 {
                // SAFETY: the whole warp takes this branch together.
                let (own, other) =
                    (pairs[pair], unsafe { warp_shuffle_idx(pairs[pair], lane_id() ^ 4) });
                pairs[pair] =
                    if is_odd { other >> BITS | own & !first } else { own & first | other << BITS };
            }
        }
        pairs
    }

    /// The address of a row's scale, in the one lane of the row's four that loads and stores it.
    /// That lane is found from `index`, because a test of its number would be kept in a register.
    #[cfg_attr(gpu, inline(always))]
    fn own_scale(&self, row_half: usize) -> Option<DevPtr<f32>> {
        (self.exist[row_half] & self.index.is_multiple_of(8))
            .then_some(self.scale.at(8 * row_half as u32))
    }

    /// Starts to load one N tile of a state of `f32`.
    ///
    /// # Safety
    /// The slot is readable, and holds a state of this layer in `f32`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_f32(&self, n_tile: usize) -> [[f32; 2]; 16] {
        let mut loaded = [[0.0; 2]; 16];
        self.for_each_pair::<[u32; 2]>(n_tile, |pair, from| {
            // SAFETY: the slot is readable, and `for_each_pair` visits only elements that it has.
            loaded[pair.0] = cast(unsafe { from.load() })
        });
        loaded
    }

    /// Replaces `state` by `state * decay` plus the slot's state.
    ///
    /// # Safety
    /// The whole warp calls this. The slot is readable, and holds a state of this layer in the type
    /// `element`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_to<const N_TILES: usize>(
        &self,
        state: &mut [Accumulator; N_TILES],
        decay: f32,
    ) {
        if self.element.has_8_bits() {
            // SAFETY: the whole warp is here, and the slot holds codes and their scales.
            return unsafe { self.add_codes_to(state, decay) };
        }
        // A split sequence adds many partial states in a row. Two N tiles leave the registers to
        // load each of those in one trip to memory.
        if N_TILES == 2 && self.element == StateType::F32 {
            let mut loaded = [[[0.0; 2]; 16]; N_TILES];
            for n_tile in 0..N_TILES {
                // SAFETY: the slot is readable, and holds `f32`.
                loaded[n_tile] = unsafe { self.load_f32(n_tile) };
            }
            for n_tile in 0..N_TILES {
                // SAFETY: the whole warp is here.
                let loaded = unsafe { self.reordered(loaded[n_tile]) };
                state[n_tile] =
                    state[n_tile].map(|pair, at, old| fma(old, decay, loaded[pair.0][at]));
            }
            return;
        }
        for n_tile in 0..N_TILES {
            // SAFETY: the slot is readable, and `for_each_pair` visits only elements that it has.
            let loaded = unsafe {
                if self.element == StateType::F32 {
                    self.load_f32(n_tile)
                } else {
                    let mut halves = [0; 16];
                    self.for_each_pair::<u32>(n_tile, |pair, from| halves[pair.0] = from.load());
                    halves.map(|pair| self.element.widen_pair(pair))
                }
            };
            // SAFETY: the whole warp is here.
            let loaded = unsafe { self.reordered(loaded) };
            state[n_tile] = state[n_tile].map(|pair, at, old| fma(old, decay, loaded[pair.0][at]));
        }
    }

    /// [`Self::add_to`] for a state of 8 bits.
    ///
    /// # Safety
    /// The conditions of [`Self::add_to`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_codes_to<const N_TILES: usize>(
        &self,
        state: &mut [Accumulator; N_TILES],
        decay: f32,
    ) {
        // SAFETY: the slot is readable, only rows and elements that it has are loaded, and the whole
        // warp reaches the shuffles.
        unsafe {
            let own = [0, 1].map(|row_half| self.own_scale(row_half).map_or(0.0, |it| it.load()));
            for n_tile in 0..N_TILES {
                let mut codes = [0; 16];
                self.for_each_pair::<u16>(n_tile, |pair, from| codes[pair.0] = from.load().into());
                let codes = self.reordered_bits::<8>(codes);
                let loaded = match self.element {
                    StateType::INT8 => widen_codes(StateType::INT8, codes),
                    _ => widen_codes(StateType::E4M3, codes),
                };
                let scales =
                    own.map(|it| f32::from_bits(warp_shuffle_idx(it.to_bits(), lane_id() & !3)));
                state[n_tile] = state[n_tile].map(|pair, at, old| {
                    fma(loaded[pair.0][at], scales[pair.row_half()], old * decay)
                });
            }
        }
    }

    /// Stores `state` in the slot. `dither` gives that of the first element, and is not called for `f32`.
    ///
    /// # Safety
    /// The whole warp calls this. The slot is writable, and holds a state of this layer in the type
    /// `element`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<const N_TILES: usize>(
        &self,
        state: &[Accumulator; N_TILES],
        dither: impl FnOnce() -> Dither,
    ) {
        // SAFETY: the slot is writable, `for_each_pair` visits only elements that it has, and the
        // whole warp reaches the shuffles.
        unsafe {
            if self.element == StateType::F32 {
                for n_tile in 0..N_TILES {
                    let pairs = self.reordered(state[n_tile].pairs());
                    self.for_each_pair::<[u32; 2]>(n_tile, |pair, to| {
                        to.store(cast(pairs[pair.0]))
                    });
                }
                return;
            }
            let upper = dither().after(self.index);
            let dithers = [upper, upper.after(8 * self.shape.columns)];
            if self.element.has_8_bits() {
                return self.store_codes(state, dithers);
            }
            for n_tile in 0..N_TILES {
                let dithers = dithers.map(|dither| dither.after(TILE * n_tile as u32));
                let halves = match self.element {
                    StateType::BF16 => round(StateType::BF16, &state[n_tile], dithers),
                    _ => round(StateType::F16, &state[n_tile], dithers),
                };
                let halves = self.reordered_bits::<16>(halves);
                self.for_each_pair::<u32>(n_tile, |pair, to| to.store(halves[pair.0]));
            }
        }
    }

    /// [`Self::store`] for a state of 8 bits. `dithers` has the dither of the first pair in each row.
    ///
    /// # Safety
    /// The conditions of [`Self::store`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_codes<const N_TILES: usize>(
        &self,
        state: &[Accumulator; N_TILES],
        dithers: [Dither; 2],
    ) {
        // The columns past the state's last hold zeros, unless the whole row is NaN.
        let mut amax = [0.0; 2];
        for n_tile in 0..N_TILES {
            for pair in Pair::all() {
                let ([low, high], row) = (state[n_tile].get(pair), &mut amax[pair.row_half()]);
                *row = max_magnitude_or_nan(*row, max_magnitude_or_nan(low, high));
            }
        }
        // SAFETY: the whole warp reaches the shuffles. The slot is writable, and only rows and
        // elements that it has are stored.
        unsafe {
            for bit in 0..2 {
                amax = amax.map(|own| max_magnitude_or_nan(own, warp_shuffle_xor(own, 1 << bit)));
            }
            let scales = amax.map(|amax| self.element.row_scale(amax));
            for row_half in 0..2 {
                if let Some(to) = self.own_scale(row_half) {
                    to.store(scales[row_half].value);
                }
            }
            for n_tile in 0..N_TILES {
                let dithers = dithers.map(|dither| dither.after(TILE * n_tile as u32));
                let codes = match self.element {
                    StateType::INT8 => {
                        round_codes(StateType::INT8, &state[n_tile], scales, dithers)
                    }
                    _ => round_codes(StateType::E4M3, &state[n_tile], scales, dithers),
                };
                let codes = self.reordered_bits::<8>(codes);
                self.for_each_pair::<u16>(n_tile, |pair, to| to.store(codes[pair.0] as u16));
            }
        }
    }
}

/// Widens the pairs of codes of one N tile.
#[cfg_attr(gpu, inline(always))]
fn widen_codes(element: StateType, codes: [u32; 16]) -> [[f32; 2]; 16] {
    let mut values = [[0.0; 2]; 16];
    for pair in 0..16 {
        let [low, high, ..] = element.widen_codes(codes[pair]);
        values[pair] = [low, high];
    }
    values
}

/// [`round`] to 8 bits. Each pair of codes is the low half of its word.
#[cfg_attr(gpu, inline(always))]
fn round_codes(
    element: StateType,
    n_tile: &Accumulator,
    scales: [RowScale; 2],
    dithers: [Dither; 2],
) -> [u32; 16] {
    let mut codes = [0; 16];
    for pair in Pair::all() {
        let dither = dithers[pair.row_half()].after(pair.pack_column());
        let [first, second] = [dither, dither.after(1)].map(|it| element.rounding_offset(it));
        let [low, high] = n_tile.get(pair).map(settle);
        let quad = element.round_codes(
            [low, high, 0.0, 0.0],
            scales[pair.row_half()],
            [first, second, 0, 0],
        );
        codes[pair.0] = quad & 0xFFFF;
    }
    codes
}

/// Rounds the pairs of one N tile to 16 bits. `dithers` has the dither of the first pair in each
/// row.
#[cfg_attr(gpu, inline(always))]
fn round(element: StateType, n_tile: &Accumulator, dithers: [Dither; 2]) -> [u32; 16] {
    let mut halves = [0; 16];
    for pair in Pair::all() {
        let dither = dithers[pair.row_half()].after(pair.pack_column());
        halves[pair.0] = dither.round_pair(element, n_tile.get(pair));
    }
    halves
}
