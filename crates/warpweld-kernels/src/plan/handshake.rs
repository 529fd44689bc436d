//! The interpreter's part in the group's [handshake](crate::collective::header), by which ranks
//! check that they make the same call.
//!
//! The last warp of each block performs the handshake. For packet plans the host adds a warp that
//! has no data to move, so that the tags travel at the same time as the packets.
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract, which keeps every rank's header live.

use warpweld_simt::warp::{WARP_SIZE, sync_warp, warp_shuffle_idx};
use warpweld_simt::{hint, thread};

use super::block::{BlockState, var_ptr};
use super::bytecode::{Var, flags};
use super::deadline::Deadline;
use super::instruction::Instruction;
use super::params::PlanParams;
use super::tag::{send, tag};
use crate::collective::OUT_OF_STEP;
use crate::collective::header::Tag;
use crate::collective::workspace::MAX_BLOCKS;

/// Marks a status word that reports a peer whose tag did not arrive in time. The low byte is that
/// peer, and the bits in between are the block that waited.
pub const MISSING_TAG: u32 = 1 << 29;

/// Does the parts of the handshake that the instruction's flags ask for, and returns whether the
/// call has failed.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run(block: &BlockState<'_>, inst: &Instruction) -> bool {
    let (params, lane) =
        (block.params, inst.thread().wrapping_sub(thread::block_dim_x() - WARP_SIZE));
    // These are recomputed here, so that nothing derived from them holds a register during other
    // instructions.
    let grid_position =
        [thread::block_idx_x(), thread::grid_dim_x()].map(|value| inst.after(value, !0));
    // SAFETY: the headers are live. Only the last warp passes the first test, and all its lanes do,
    // as the shuffles in `begin` require.
    unsafe {
        lane < WARP_SIZE
            && (inst.has(flags::BEGINS_HANDSHAKE) && begin(params, grid_position, lane)
                || inst.has(flags::AWAITS_HANDSHAKE) && await_tags(params, grid_position[0], lane))
    }
}

/// Computes this call's tag, which block 0 sends. Returns whether an earlier call has failed.
#[cfg_attr(gpu, inline(always))]
unsafe fn begin(params: &PlanParams, [block, blocks]: [u32; 2], lane: u32) -> bool {
    let header = params.header;
    // SAFETY: the header is live, and has a table of all ranks. Lane 0 has read the block's state
    // before any lane passes the shuffles and overwrites it.
    unsafe {
        let sends = (block == 0) & (params.proxy_sends_tags == 0) & (lane < params.world);
        // This load is in flight together with the load of the block's state.
        let peer = if sends { header.of(lane) } else { header };
        let (mut count, mut poisoned) = (0, 0);
        if lane == 0 {
            let state = header.block_state(block);
            (count, poisoned) = (state.count.wrapping_add(1), state.poisoned.into());
            var_ptr(Var::TAG).store_u64(Tag::new(count, params.signature).0.into());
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
                if params.proxy_sends_tags == 0 { lane + WARP_SIZE } else { lane },
                WARP_SIZE,
            );
        }
        // The blocks of a larger grid share their states, so the host enqueues a kernel that counts
        // the handshake afterwards.
        if blocks <= MAX_BLOCKS {
            header.store_counts(count, block + lane * blocks, WARP_SIZE * blocks);
        }
        sync_warp();
    }
    false
}

/// Waits for the peers' tags, and returns whether one is missing or differs.
#[cfg_attr(gpu, inline(always))]
unsafe fn await_tags(params: &PlanParams, block: u32, mut sender: u32) -> bool {
    // SAFETY: the header has a flag for each rank, and `sender` stays below `world`.
    unsafe {
        let tag = tag();
        while sender < params.world {
            hint::no_unroll();
            let (flag, mut deadline) = (params.header.flag(tag, sender), Deadline::new());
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
                if deadline.has_expired(params, || MISSING_TAG | block << 8 | sender) {
                    return true;
                }
            }
            sender += WARP_SIZE;
        }
    }
    false
}
