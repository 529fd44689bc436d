//! Sends and withdraws the tag that identifies this rank's call in the handshake.
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract, after the block's first instruction has computed the tag.

use warpweld_simt::{hint, thread};

use super::block::var_ptr;
use super::bytecode::Var;
use super::params::PlanParams;
use super::queue;
use crate::collective::header::Tag;

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn tag() -> Tag {
    // SAFETY: the block's first instruction has stored the variable.
    Tag(unsafe { var_ptr(Var::TAG).load_u64() } as u32)
}

/// Sends a tag to every `stride`th rank from `peer` on. If the proxy sends the tags, the thread
/// whose `peer` is 0 hands it the tag instead.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn send(params: &PlanParams, tag: u32, mut peer: u32, stride: u32) {
    // SAFETY: the proxy's queue has both tag words, and the header has a table of all ranks.
    unsafe {
        if params.proxy_sends_tags != 0 {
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

/// Withdraws this rank's tag before its output is filled with NaN, so that a late peer does not
/// trust what it reads here.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn withdraw(params: &PlanParams) {
    hint::stop_race_check();
    // SAFETY: the block's first instruction stored the tag, a whole timeout ago, and the headers
    // are live.
    unsafe { send(params, tag().withdrawn(), 0, 1) };
    thread::system_fence();
}
