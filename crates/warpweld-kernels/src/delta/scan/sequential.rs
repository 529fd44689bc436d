//! Takes a consumer's state through a chunk token by token, in `f32` and without tensor cores.

use warpweld_simt::hint::no_unroll;
use warpweld_simt::math::{approximate_exp2, fma};
use warpweld_simt::warp::{lane_id, sync_warp, warp_shuffle_xor};

use super::factors::Field;
use super::smem::Stage;
use crate::element::Half;
use crate::tile::{Accumulator, Pair, SmemTile, TILE, WARP_ROWS};

/// Returns the state after the chunk. With `HAS_OUTPUTS`, this also overwrites the tile of `V` with `O`.
///
/// # Safety
/// The whole warp calls this while it holds a sequential chunk, whose tiles and records are complete.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn update<T: Half, const K_TILES: usize, const HAS_OUTPUTS: bool>(
    Stage { k, q, v, records, .. }: Stage<T>,
    warp_tile: u32,
    mut state: [Accumulator; K_TILES],
) -> [Accumulator; K_TILES] {
    // SAFETY: only this warp uses its 16 columns of `V`, and its barrier separates their loads from their stores.
    unsafe {
        for token in 0..TILE {
            no_unroll();
            let decay = approximate_exp2(records.of(Field::LOG_DECAY, token));
            for k_tile in 0..K_TILES {
                state[k_tile] = state[k_tile].scale_rows([decay; 2]);
            }
            let (predicted, mut updates) = (read_state(&state, k, token), [0.0; 2]);
            let channel = |half| WARP_ROWS * warp_tile + Pair(half).row();
            for half in 0..2 {
                let [even, odd] = load_pair(v, token, channel(half) & !1);
                let value = if channel(half).is_multiple_of(2) { even } else { odd };
                let residual = fma(predicted[half], records.of(Field::Key, token), value);
                updates[half] = residual * records.of(Field::Weight, token);
            }
            for k_tile in 0..K_TILES {
                let key = load_row(k.after(k_tile as u32), token);
                state[k_tile] = state[k_tile]
                    .map(|pair, at, it| fma(updates[pair.row_half()], key[pair.0 / 2][at], it));
            }
            if HAS_OUTPUTS {
                let ([upper, lower], factor) =
                    (read_state(&state, q, token), records.of(Field::Query, token));
                let outputs = T::round_pair([upper * factor, lower * factor]);
                sync_warp();
                if lane_id().is_multiple_of(4) {
                    v.element(token, channel(0)).store_u16(outputs as u16);
                    v.element(token, channel(1)).store_u16((outputs >> 16) as u16);
                }
            }
        }
    }
    state
}

/// # Safety
/// No thread is writing the two elements, and `column` is even.
#[cfg_attr(gpu, inline(always))]
unsafe fn load_pair<T: Half>(tile: SmemTile<T>, token: u32, column: u32) -> [f32; 2] {
    // SAFETY: the pair is aligned, and is not being written.
    T::widen_pair(unsafe { tile.element(token, column).load_f32() }.to_bits())
}

/// Loads this lane's columns of one token.
///
/// # Safety
/// No thread is writing the tile.
#[cfg_attr(gpu, inline(always))]
unsafe fn load_row<T: Half>(tile: SmemTile<T>, token: u32) -> [[f32; 2]; 8] {
    let mut row = [[0.0; 2]; 8];
    for pack in 0..8 {
        // SAFETY: the tile is not being written, and a pair's column is even.
        row[pack] = unsafe { load_pair(tile, token, Pair(2 * pack).column()) };
    }
    row
}

/// Multiplies this lane's two rows of the state by one token of `K` or `Q`.
///
/// # Safety
/// The whole warp calls this, and no thread is writing the tiles.
#[cfg_attr(gpu, inline(always))]
unsafe fn read_state<T: Half, const K_TILES: usize>(
    state: &[Accumulator; K_TILES],
    tiles: SmemTile<T>,
    token: u32,
) -> [f32; 2] {
    let mut sums = [[0.0; 2]; 2];
    // SAFETY: the tiles are not being written, and the whole warp reaches the shuffles.
    unsafe {
        for k_tile in 0..K_TILES {
            let row = load_row(tiles.after(k_tile as u32), token);
            for pair in Pair::all() {
                for at in 0..2 {
                    let sum = &mut sums[pair.row_half()][at];
                    *sum = fma(state[k_tile].get(pair)[at], row[pair.0 / 2][at], *sum);
                }
            }
        }
        let mut sums = sums.map(|[even, odd]| even + odd);
        // Four adjacent lanes share a row.
        for bit in 0..2 {
            for half in 0..2 {
                sums[half] += warp_shuffle_xor(sums[half], 1 << bit);
            }
        }
        sums
    }
}
