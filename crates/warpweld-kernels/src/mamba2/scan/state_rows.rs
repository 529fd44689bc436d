//! Loads a warp's 16 rows of the state from a slot, and stores them to one.

use bytemuck::cast;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::math::fma;
use warpweld_simt::warp::{WARP_SIZE, lane_id};

use super::scheduler::{Span, WorkTile};
use crate::mamba2::layer::Layer;
use crate::recurrent::dither::{Digest, Dither};
use crate::recurrent::states::StateType;
use crate::tile::{Accumulator, Pair, TILE, WARP_ROWS};

/// The channel of each of a lane's two rows. It may be past the head's last channel.
#[cfg_attr(gpu, inline(always))]
pub(super) fn channels(work_tile: &WorkTile, warp_tile: u32) -> [u32; 2] {
    [0, 1].map(|row_half| work_tile.first_channel + WARP_ROWS * warp_tile + Pair(row_half).row())
}

/// Hashes what seeds the stochastic rounding after a span: the state, and the last token's `B` and
/// `C`. Those two vary from call to call even while the state hardly does.
///
/// # Safety
/// The span is one of this work tile's, and `B` and `C` are readable for the sequence's tokens.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn digest<const N_TILES: usize>(
    layer: &Layer,
    work_tile: &WorkTile,
    span: &Span,
    state: &[Accumulator; N_TILES],
) -> Digest {
    let mut digest = Digest::default();
    for n_tile in 0..N_TILES {
        for pair in Pair::all() {
            digest = digest.with(state[n_tile].get(pair).map(f32::to_bits));
        }
    }
    let (group, mut column) = (work_tile.group, afresh(lane_id(), span.length));
    let last =
        (span.start + span.length).checked_sub(1).filter(|&it| it >= work_tile.sequence.start);
    let Some(last) = last else { return digest };
    for _ in 0..layer.state_size.div_ceil(WARP_SIZE) {
        no_unroll();
        let at = column.min(layer.state_size - 1);
        // SAFETY: the sequence has token `last`, and `at` is clamped to the state size.
        let [b, c] = [&layer.b, &layer.c].map(|it| unsafe { it.at(last, group, at).load() });
        digest = digest.with([u32::from(b) << 16 | u32::from(c)]);
        column += WARP_SIZE;
    }
    digest
}

/// Where a lane's two rows lie in one slot.
pub(super) struct StateRows {
    /// The address of the lane's first pair in each row.
    addresses: [DevPtr<u8>; 2],
    /// The index among the state's elements of the first pair in the upper row.
    index: u32,
    /// Whether the head has each of the two rows.
    exist: [bool; 2],
    columns: u32,
    element: StateType,
}

impl StateRows {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(
        layer: &Layer,
        work_tile: &WorkTile,
        warp_tile: u32,
        slot: DevPtr<u8>,
        element: StateType,
    ) -> Self {
        let channels = channels(work_tile, warp_tile);
        let index = |channel: u32| {
            (work_tile.head * layer.channels + channel) * layer.state_size + Pair(0).column()
        };
        let address = |channel| slot.offset(u64::from(index(channel)) * u64::from(element.bytes()));
        Self {
            addresses: channels.map(address),
            index: index(channels[0]),
            exist: channels.map(|channel| channel < layer.channels),
            columns: layer.state_size,
            element,
        }
    }

    /// Visits those of the lane's pairs in one N tile that the state has, each with its address.
    #[cfg_attr(gpu, inline(always))]
    fn for_each_pair<U>(&self, n_tile: usize, mut visit: impl FnMut(Pair, DevPtr<U>)) {
        for row_half in 0..2 {
            let columns = opaque(if self.exist[row_half] { self.columns } else { 0 });
            for pair in (0..8).map(|pack| Pair(2 * pack + row_half)) {
                let column = TILE * n_tile as u32 + pair.pack_column();
                if column < columns {
                    visit(pair, self.addresses[row_half].cast::<U>().at(column / 2));
                }
            }
        }
    }

    /// Replaces `state` by `state * decay` plus the slot's state.
    ///
    /// # Safety
    /// The slot is readable, and holds a state of this layer in the type `element`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_to<const N_TILES: usize>(
        &self,
        state: &mut [Accumulator; N_TILES],
        decay: f32,
    ) {
        for n_tile in 0..N_TILES {
            let mut loaded = [[0.0; 2]; 16];
            // SAFETY: the slot is readable, and `for_each_pair` visits only elements that it has.
            unsafe {
                if self.element == StateType::F32 {
                    self.for_each_pair::<[u32; 2]>(n_tile, |pair, from| {
                        loaded[pair.0] = cast(from.load())
                    });
                } else {
                    let mut halves = [0; 16];
                    self.for_each_pair::<u32>(n_tile, |pair, from| halves[pair.0] = from.load());
                    loaded = halves.map(|pair| self.element.widen_pair(pair));
                }
            }
            state[n_tile] = state[n_tile].map(|pair, at, old| fma(old, decay, loaded[pair.0][at]));
        }
    }

    /// Stores `state` in the slot. `digest` is called only for a state of 16 bits.
    ///
    /// # Safety
    /// The whole warp calls this. The slot is writable, and holds a state of this layer in the type
    /// `element`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<const N_TILES: usize>(
        &self,
        state: &[Accumulator; N_TILES],
        digest: impl FnOnce() -> Digest,
    ) {
        // SAFETY: the slot is writable, `for_each_pair` visits only elements that it has, and the
        // whole warp reaches `dither`.
        unsafe {
            if self.element == StateType::F32 {
                for n_tile in 0..N_TILES {
                    let values = |pair| cast(state[n_tile].get(pair));
                    self.for_each_pair::<[u32; 2]>(n_tile, |pair, to| to.store(values(pair)));
                }
                return;
            }
            let upper = digest().dither().after(self.index);
            let dithers = [upper, upper.after(8 * self.columns)];
            for n_tile in 0..N_TILES {
                let dithers = dithers.map(|dither| dither.after(TILE * n_tile as u32));
                let halves = match self.element {
                    StateType::BF16 => round(StateType::BF16, &state[n_tile], dithers),
                    _ => round(StateType::F16, &state[n_tile], dithers),
                };
                self.for_each_pair::<u32>(n_tile, |pair, to| to.store(halves[pair.0]));
            }
        }
    }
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
