//! The kernels that run token by token.

use bytemuck::Zeroable;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::thread::{block_idx_x, grid_dim_x, thread_idx_x};

use super::held::{Held, In8Bits, InF32};
use super::params::DecodeParams;
use super::tile::Tile;
use super::token::Loaded;
use crate::recurrent::sequences::NO_SLOT;
use crate::recurrent::states::StateType;

/// Runs the recurrence for any activations, on states of `f32` if they are `WIDE`, and otherwise of 16 bits.
///
/// # Safety
/// Every pointer in `params` that is not null is valid for the shape that its field describes. The grid has
/// a CTA for each tile of each sequence, with the threads and the shared memory that `params` asks for.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn general<const K_BY_V: bool, const WIDE: bool>(params: &DecodeParams) {
    let mut params = *params;
    let element = &mut params.layer.states.element;
    let narrow = if *element == StateType::BF16 { StateType::BF16 } else { StateType::F16 };
    *element = if WIDE { StateType::F32 } else { narrow };
    // SAFETY: the type has the value that it replaces.
    unsafe { run::<InF32, K_BY_V>(&params) }
}

/// [`general`] for a call that [is usual](DecodeParams::is_usual), with activations of bf16. The states are
/// `f32` if they are `WIDE`, and otherwise bf16.
///
/// # Safety
/// The conditions of [`general`] hold.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn usual<const K_BY_V: bool, const WIDE: bool>(params: &DecodeParams) {
    let params = &params.as_usual(if WIDE { StateType::F32 } else { StateType::BF16 });
    let (layer, tables, states) = (&params.layer, &params.layer.sequences, &params.layer.states);
    let (index, cta) = tables.find_cta(params.later_ctas, block_idx_x());
    let tile = &Tile::<K_BY_V>::new(params, [cta, thread_idx_x()], true);
    // SAFETY: the constants have the values that they replace. The rest is as in `run`.
    unsafe {
        begin(tile, index);
        // A usual call needs no table to find its token.
        let (token, batch) = (Loaded::load(tile, index), tables.batch());
        let Some(sequence) = batch.get(index) else {
            return tile.lane.zero_padding(layer, batch, index, true);
        };
        let loaded = InF32::load(tile, states.initial_slot(sequence.read_slot));
        // Here the wait for the later CTA's slot delays no load, and a small batch skips it.
        if (thread_idx_x() == 0) & (block_idx_x() + params.lookahead < grid_dim_x()) {
            let (later_slot, prefetch) = tables.look_ahead(
                params.later_ctas,
                params.lookahead,
                #[cfg_attr(gpu, inline(always))]
                |cta, slot| Tile::<K_BY_V>::new(params, [cta, 0], true).prefetch(slot),
            );
            prefetch(later_slot);
        }
        let sequence = batch.checked(sequence, states.pools(), cta == 0);
        let token = token.widen(tile).or_nan(sequence.failed);
        let mut state = InF32::new(tile, loaded, false);
        state.advance(tile, token, index, true);
        state.store(tile, states.last_slot(sequence.write_slot));
    }
}

/// [`general`] for states of INT8, or else of E4M3. Both layouts are dealt to lanes as `[V, K]` is, which keeps
/// a channel and its scale within one warp.
///
/// # Safety
/// The conditions of [`general`] hold.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn on_8_bits<const INT8: bool>(params: &DecodeParams) {
    let mut params = *params;
    params.layer.states.element = if INT8 { StateType::INT8 } else { StateType::E4M3 };
    // SAFETY: the constant has the value that it replaces.
    unsafe { run::<In8Bits, false>(&params) }
}

/// Waits for the previous kernel. The first CTAs prefetch their tile of sequence `index` meanwhile.
///
/// # Safety
/// The operands are valid, and have the sequence.
#[cfg_attr(gpu, inline(always))]
unsafe fn begin<const K_BY_V: bool>(tile: &Tile<K_BY_V>, index: u32) {
    if (block_idx_x() < tile.params.prefetching_ctas) & (thread_idx_x() == 0) {
        // SAFETY: the caller meets the same conditions.
        unsafe { tile.prefetch(tile.params.layer.sequences.guess_slot(index)) }
    }
    follow_predecessor();
}

/// # Safety
/// The conditions of [`general`] hold.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<S: Held<K_BY_V>, const K_BY_V: bool>(params: &DecodeParams) {
    let (layer, states) = (&params.layer, &params.layer.states);
    let (index, cta) = layer.sequences.find_cta(params.later_ctas, block_idx_x());
    let tile = &Tile::<K_BY_V>::new(params, [cta, thread_idx_x()], false);
    // There are no registers to keep what follows from the lane's place.
    let tile_again = {
        #[cfg_attr(gpu, inline(always))]
        |counter| {
            Tile::<K_BY_V>::new(params, [cta, thread_idx_x()].map(|it| afresh(it, counter)), false)
        }
    };
    // SAFETY: the operands are valid, and the whole CTA has the same sequence, whose slots are checked before
    // a store. A slot beyond the pool is null. A lane writes only the part of the state that it alone has read.
    unsafe {
        begin(tile, index);
        let batch = layer.sequences.batch().speculating();
        let Some(sequence) = batch.get(index) else {
            return tile.lane.zero_padding(layer, batch, index, true);
        };
        let loaded = S::load(tile, states.initial_slot(sequence.read_slot));
        let mut next =
            if sequence.length > 0 { Loaded::load(tile, sequence.start) } else { Loaded::zeroed() };
        let sequence = batch.checked(sequence, states.pools(), cta == 0);
        let mut state = S::new(tile, loaded, sequence.failed);
        // A round takes the state from one token before `done` to `done`, so the first only saves it.
        for done in u32::from((sequence.length > 0) & (layer.sequences.checkpoints == 0)).. {
            no_unroll();
            if done > 0 {
                let (tile, position) = (&tile_again(done), sequence.start + done - 1);
                state.advance(tile, next.widen(tile), position, done == 1);
            }
            // The last state follows the checkpoints in one loop, which halves the code for stores.
            let (entries, is_last) = (batch.entries_after(done), done == sequence.length);
            for entry in entries.start..entries.end + u32::from(is_last) {
                no_unroll();
                let slot = if entry < entries.end {
                    let (length, slot) = batch.checkpoint(&sequence, entry);
                    states.checkpoint_slot(if length == done { slot } else { NO_SLOT })
                } else {
                    states.last_slot(sequence.write_slot)
                };
                let tile = tile_again(entry);
                state.store(&Tile { state: tile.state.row_by_row(), ..tile }, slot);
            }
            if is_last {
                break;
            }
            // The stores have left no registers for starting these loads earlier.
            next = Loaded::load(&tile_again(done), sequence.start + done);
        }
        tile_again(sequence.length).lane.zero_padding(layer, batch, index, false);
    }
}
