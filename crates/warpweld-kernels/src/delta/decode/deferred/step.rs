//! The kernels that decode on a deferred state, or flush it.

use bytemuck::Zeroable;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::thread::{block_idx_x, sync_threads, thread_idx_x};

use super::params::DeferredParams;
use super::tokens::PendingTokens;
use crate::delta::decode::held::{Held, InF32};
use crate::delta::decode::tile::Tile;
use crate::delta::decode::token::Loaded;
use crate::recurrent::deferred::Plan;
use crate::recurrent::floats::FloatType;
use crate::recurrent::sequences::NO_SLOT;
use crate::recurrent::states::{Slot, StateType};
use crate::tile::uniform;

/// Runs the decode step or a flush, for activations of 16 bits and deferred states of a float type.
///
/// # Safety
/// Every pointer in `params` that is not null is valid for the shape that its field describes. The grid has
/// a CTA for each tile of each sequence, with the threads and the shared memory that `params` asks for.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn general<const K_BY_V: bool>(params: &DeferredParams) {
    let mut params = *params;
    let activations = &mut params.step.layer.activations;
    *activations = if *activations == FloatType::BF16 { FloatType::BF16 } else { FloatType::F16 };
    // SAFETY: the type has the value that it replaces.
    unsafe { run::<K_BY_V, false>(params) }
}

/// [`general`] for a step that [is usual](crate::delta::decode::DecodeParams::is_usual), on states of `f32`.
///
/// # Safety
/// The conditions of [`general`] hold.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn usual<const K_BY_V: bool>(params: &DeferredParams) {
    let params =
        DeferredParams { step: params.step.as_usual(StateType::F32), flushes: 0, ..*params };
    // SAFETY: the constants have the values that they replace.
    unsafe { run::<K_BY_V, true>(params) }
}

/// # Safety
/// The conditions of [`general`] hold. If `USUAL`, the call is usual.
#[cfg_attr(gpu, inline(always))]
unsafe fn run<const K_BY_V: bool, const USUAL: bool>(mut params: DeferredParams) {
    let layer = &mut params.step.layer;
    (layer.k_by_v, layer.states.initial) = (K_BY_V.into(), layer.states.last);
    let (params, step, layer) = (&params, &params.step, &params.step.layer);
    let (tables, states, flushes) = (&layer.sequences, &layer.states, params.flushes != 0);
    let (index, cta) = tables.find_cta(step.later_ctas, block_idx_x());
    let tile = &Tile::<K_BY_V>::new(step, [cta, thread_idx_x()], USUAL);
    // There are no registers to keep what follows from the lane's place.
    let tile_again = {
        #[cfg_attr(gpu, inline(always))]
        |counter| {
            let cta = if USUAL { cta } else { afresh(cta, counter) };
            Tile::<K_BY_V>::new(step, [cta, afresh(thread_idx_x(), counter)], USUAL)
        }
    };
    // SAFETY: the operands are valid, and the whole CTA has the same sequence, whose slots are checked before a
    // store. A slot beyond the pool is null. Only this CTA has the tile and its entries, and a key is stored only
    // where no CTA reads. Every thread has read the counters and the old entries before the tokens first arrive,
    // and they are overwritten after that.
    unsafe {
        if (block_idx_x() < step.prefetching_ctas) & (thread_idx_x() == 0) {
            params.prefetch(tile, tables.guess_slot(index));
        }
        follow_predecessor();
        let (later_slot, prefetch) = tables.look_ahead(
            step.later_ctas,
            step.lookahead,
            #[cfg_attr(gpu, inline(always))]
            |cta, slot| params.prefetch(&Tile::<K_BY_V>::new(step, [cta, 0], USUAL), slot),
        );
        // A usual call needs no table to find its token.
        let mut next = if USUAL { Loaded::load(tile, index) } else { Loaded::zeroed() };
        let batch = tables.batch();
        let found = if flushes { batch.to_flush(index, &states.last) } else { batch.get(index) };
        let Some(mut sequence) = found else {
            prefetch(later_slot);
            return tile.lane.zero_padding(layer, batch, index, true);
        };
        // It has come with this CTA's slot. A later wait for it would also wait for the loads in between.
        let later_slot = uniform(later_slot);
        let (counters, length) = (params.counters(tile, sequence.read_slot), sequence.length);
        let loaded = counters.load();
        if !USUAL && length > 0 {
            next = Loaded::load(tile, sequence.start);
        }
        prefetch(later_slot);
        if !flushes {
            sequence = batch.checked(sequence, states.pools(), cta == 0);
        }
        let loaded = loaded.arrived();
        if flushes & !loaded.is_marked() {
            return;
        }
        batch.check_drafts(&mut sequence);
        let pending = counters.pending(loaded, batch, &mut sequence);
        let from = (&params.layout, params.inputs(tile, sequence.read_slot, pending.half));
        let mut tokens = PendingTokens::load(tile, from, pending.tokens);
        let mut lines = InF32::load(tile, Slot::unscaled(states.last.slot(sequence.read_slot)));

        let mut plan = batch.plan(&sequence, pending);
        if flushes {
            (plan.slot, plan.writes) = (sequence.read_slot, true);
        }
        let Plan { slot, certain, writes, half } = plan;
        let (has_ring, mut last_output) = (slot < states.last.slots, 0.0);
        // A round takes the state from one token before `done` to `done`, so the first only saves it.
        let mut done = u32::from(USUAL | (length > 0) & (tables.checkpoints == 0));
        let mut q_factor = if done > 0 { tokens.push(tile, next) } else { 0.0 };
        if thread_idx_x() == 0 {
            lines[0][0][0] = pending.first_word;
        }
        let mut held = InF32::new(tile, lines, sequence.failed);
        loop {
            no_unroll();
            let tile = &if USUAL {
                Tile::new(step, [cta, thread_idx_x()], true)
            } else {
                tile_again(done)
            };
            tokens.arrive();
            if has_ring & (done > 0) & (!writes | (done > certain)) {
                tokens.store_newest(tile, (&params.layout, params.inputs(tile, slot, half)));
            }
            if writes & (done <= certain) {
                tokens.drain_into(tile, &mut held);
            }
            let tile = &tile_again(tokens.count);
            if done > 0 {
                last_output = match USUAL {
                    true => tokens.output::<K_BY_V, 1>(tile, &held.state),
                    false => tokens.output::<K_BY_V, 2>(tile, &held.state),
                };
                tile.lane.store_output(layer, sequence.start + done - 1, || last_output * q_factor);
            }
            // The last state follows the checkpoints in one loop, which halves the code for stores.
            let is_last = USUAL | (done == length);
            for entry in 0..if writes { tables.checkpoints + u32::from(is_last) } else { 0 } {
                no_unroll();
                let slot = if entry < tables.checkpoints {
                    let (length, slot) = batch.checkpoint(&sequence, entry);
                    states.checkpoint.slot(if length == done { slot } else { NO_SLOT })
                } else {
                    states.last.slot(slot)
                };
                let tile = tile_again(entry + tokens.count);
                held.store(&Tile { state: tile.state.row_by_row(), ..tile }, Slot::unscaled(slot));
            }
            if is_last {
                break;
            }
            let tile = &tile_again(done + 1);
            next = Loaded::load(tile, sequence.start + done);
            sync_threads();
            (q_factor, done) = (tokens.push(tile, next), done + 1);
        }
        let tile = &tile_again(tokens.count);
        if (thread_idx_x() == 0) & has_ring & (length > 0) & (tokens.count > 0) {
            let output = (cta == 0).then_some(last_output);
            params.counters(tile, slot).store(
                pending.first_word,
                plan,
                [length, tokens.count],
                output,
            );
        }
        if !tables.offsets.is_null() {
            tile.lane.zero_padding(layer, batch, index, false);
        }
    }
}
