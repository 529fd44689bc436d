//! A plan's part in the group's [handshake](crate::collective::header).
//!
//! The last warp of each block does it. Where latency counts, the host adds a warp that has no data to
//! move, so that the tags travel beside the packets.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use warpweld_simt::warp::{WARP_SIZE, sync_warp, warp_shuffle_idx};
use warpweld_simt::{hint, thread};

use super::block::{Block, Step, place_of};
use super::watch::Watch;
use super::{PlanParams, Slot, flags, queue};
use crate::collective::OUT_OF_STEP;
use crate::collective::header::Tag;
use crate::collective::workspace::MAX_BLOCKS;

/// Marks a status word whose peer sent no tag in time. The low byte is that peer, and the bits between
/// are the block that waited.
pub const SILENT: u32 = 1 << 29;

/// Does what the step's flags ask for, and tells whether the call has failed.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run(block: &Block<'_>, step: &Step) -> bool {
    let (params, lane) =
        (block.params, step.thread().wrapping_sub(thread::block_dim_x() - WARP_SIZE));
    // Worked out afresh, so that nothing which follows from them takes a register during other steps.
    let place = [thread::block_idx_x(), thread::grid_dim_x()].map(|value| step.after(value, !0));
    // SAFETY: see the module. Only the last warp gets past the first test, and all of it does.
    unsafe {
        lane < WARP_SIZE
            && (step.has(flags::OPENS) && begin(params, place, lane)
                || step.has(flags::CONFIRMS) && confirm(params, place[0], lane))
    }
}

#[cfg_attr(gpu, inline(always))]
unsafe fn tag() -> Tag {
    // SAFETY: see the module. The block's first step has filled the slot.
    Tag(unsafe { place_of(Slot::TAG).load_u64() } as u32)
}

/// Block 0 sends the tag. Tells whether an earlier call has failed.
#[cfg_attr(gpu, inline(always))]
unsafe fn begin(params: &PlanParams, [block, blocks]: [u32; 2], lane: u32) -> bool {
    let header = params.header;
    // SAFETY: see the module. Past the shuffles, lane 0 has read the block's state.
    unsafe {
        let sends = (block == 0) & (params.relays_tags == 0) & (lane < params.world);
        // This load is in flight together with that of the state.
        let peer = if sends { header.of(lane) } else { header };
        let (mut count, mut poisoned) = (0, 0);
        if lane == 0 {
            let state = header.block_state(block);
            (count, poisoned) = (state.count.wrapping_add(1), state.poisoned.into());
            place_of(Slot::TAG).store_u64(Tag::new(count, params.signature).0.into());
        }
        count = warp_shuffle_idx(count, 0);
        if warp_shuffle_idx(poisoned, 0) != 0 {
            return true;
        }
        let tag = Tag::new(count, params.signature);
        if sends & (lane != params.rank) {
            peer.flag(tag, params.rank).store_relaxed_sys(tag.0);
        }
        if block == 0 {
            send(
                params,
                tag.0,
                if params.relays_tags == 0 { lane + WARP_SIZE } else { lane },
                WARP_SIZE,
            );
        }
        // Blocks of a larger grid share their states, so the host counts its handshake afterwards.
        if blocks <= MAX_BLOCKS {
            header.store_counts(count, block + lane * blocks, WARP_SIZE * blocks);
        }
        sync_warp();
    }
    false
}

/// Sends a tag to every `stride`th rank from `peer` on. The proxy gets it once, in place of rank 0.
#[cfg_attr(gpu, inline(always))]
unsafe fn send(params: &PlanParams, tag: u32, mut peer: u32, stride: u32) {
    // SAFETY: see the module. The queue has both words, and the header a table of all ranks.
    unsafe {
        if params.relays_tags != 0 {
            if peer == 0 {
                params.queue.offset::<u32>(queue::TAGS).at(tag % 2).store_relaxed_sys(tag);
            }
            return;
        }
        while peer < params.world {
            hint::no_unroll();
            if peer != params.rank {
                params.header.of(peer).flag(Tag(tag), params.rank).store_relaxed_sys(tag);
            }
            peer += stride;
        }
    }
}

/// Waits for the peers' tags, and tells whether one is missing or differs.
#[cfg_attr(gpu, inline(always))]
unsafe fn confirm(params: &PlanParams, block: u32, mut sender: u32) -> bool {
    // SAFETY: see the module. Only flags of the group's ranks are read.
    unsafe {
        let tag = tag();
        while sender < params.world {
            hint::no_unroll();
            let (flag, mut watch) = (params.header.flag(tag, sender), Watch::new());
            loop {
                hint::no_unroll();
                let seen = if sender == params.rank { tag.0 } else { flag.load_relaxed_sys() };
                if seen == tag.0 {
                    break;
                }
                if tag.has_arrived(seen) {
                    // As in the collectives, block 0 must have sent its tag before the rank is poisoned.
                    let status = tag.status(seen, sender);
                    if (status & OUT_OF_STEP == 0) | (block == 0) {
                        params.header.poison(params.status, status);
                    }
                    return true;
                }
                if watch.gives_up(params, || SILENT | block << 8 | sender) {
                    return true;
                }
            }
            sender += WARP_SIZE;
        }
    }
    false
}

/// Takes the tag back before the output is spoilt, so that a late peer does not trust what it reads here.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn withdraw(params: &PlanParams) {
    hint::stop_race_check();
    // SAFETY: see the module. A whole timeout has passed since the block's first step.
    unsafe { send(params, tag().withdrawn(), 0, 1) };
    thread::system_fence();
}
