//! The interpreter's part in the group's [handshake](crate::collective::header), by which ranks
//! check that they make the same call.
//!
//! The last warp of each block performs the handshake, and releases the next kernel. For packet plans the host adds a warp that
//! has no data to move, so that the tags travel at the same time as the packets.
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract, which keeps every rank's header live.

use bytemuck::cast;
use warpweld_simt::warp::{WARP_SIZE, sync_warp};
use warpweld_simt::{grid, hint, thread};

use super::block::{BlockState, var_ptr};
use super::bytecode::{Var, flags};
use super::deadline::Deadline;
use super::instruction::{Instruction, join};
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
    // This is recomputed here, so that nothing derived from it holds a register during other
    // instructions.
    let block = inst.after(thread::block_idx_x(), !0);
    // SAFETY: the headers are live. Only the last warp passes the first test, and all its lanes do,
    // as the warp barrier in `begin` requires.
    unsafe {
        lane < WARP_SIZE
            && (inst.has(flags::BEGINS_HANDSHAKE) && begin(params, block, lane)
                || inst.has(flags::AWAITS_HANDSHAKE) && finish(params, inst, block, lane))
    }
}

/// Waits for the previous kernel, and computes this call's tag, which block 0 sends. Returns whether an
/// earlier call has failed.
///
/// The block's next barrier waits for this, so all that can be put off is left to [`finish`].
#[cfg_attr(gpu, inline(always))]
unsafe fn begin(params: &PlanParams, block: u32, lane: u32) -> bool {
    let header = params.header;
    grid::wait_for_predecessor();
    // One warp's call counts for the whole block.
    if params.launches_dependents != 0 {
        grid::launch_dependents();
    }
    // SAFETY: the header is live, and has a table of all ranks. Every lane has read the block's
    // state before any passes the warp barrier and overwrites it.
    unsafe {
        let state = header.block_state(block);
        let is_direct = (params.proxy_sends_tags == 0) & (params.world <= WARP_SIZE);
        let sends = (block == 0) & is_direct & (lane < params.world) & (lane != params.rank);
        // This load is in flight together with the load of the block's state.
        let peer = if sends { header.of(lane) } else { header };
        let count = state.count.wrapping_add(1);
        let tag = Tag::new(count, params.signature);
        if sends & !state.poisoned {
            peer.flag(tag, params.rank).store_relaxed_sys(tag.0);
        }
        if lane == 0 {
            var_ptr(Var::TAG).store_u64(join(tag.0, count));
        }
        if (block == 0) & !is_direct & !state.poisoned {
            send(params, tag.0, lane, WARP_SIZE);
        }
        sync_warp();
        state.poisoned
    }
}

/// Counts the handshake and waits for the peers' tags. Returns whether one is missing or differs.
#[cfg_attr(gpu, inline(always))]
unsafe fn finish(params: &PlanParams, inst: &Instruction, block: u32, lane: u32) -> bool {
    let blocks = inst.after(thread::grid_dim_x(), !0);
    // SAFETY: `begin` has stored the variable and read the block's state. The header has a flag for
    // each rank.
    unsafe {
        let [tag, count]: [u32; 2] = cast(var_ptr(Var::TAG).load_u64());
        let watches = (lane < params.world) & (lane != params.rank);
        let seen =
            if watches { params.header.flag(Tag(tag), lane).load_relaxed_sys() } else { tag };
        // The blocks of a larger grid share their states, so the host enqueues a kernel that counts
        // the handshake afterwards.
        if blocks <= MAX_BLOCKS {
            params.header.store_counts(count, block + lane * blocks, WARP_SIZE * blocks);
        }
        (seen != tag) | (params.world > WARP_SIZE) && await_tags(params, block, lane)
    }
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
