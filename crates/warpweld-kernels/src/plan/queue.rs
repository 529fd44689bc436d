//! The queue of port channels: a ring in host memory, which blocks fill and the proxy empties.

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::thread;

use super::REQUESTS;
use super::block::{Block, Step};
use super::watch::misses;

/// Requests that it holds. A block that finds it full waits.
pub const LENGTH: u32 = 256;
/// The offset of two words, for even and for odd handshakes. The proxy sends a tag that it finds there to
/// all peers, and zeroes the word.
pub const TAGS: u64 = 64;
/// The offset of the ring. The queue starts with the number of requests that have taken effect.
pub const RING: u64 = 128;

/// A place in the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Request {
    /// An address, or an offset in the workspace of a peer that shares no memory with this rank.
    pub to: u64,
    /// An address, or 0 for a signal, which adds one to the count at `to`.
    pub from: u64,
    /// How much to copy.
    pub bytes: u64,
    /// Whose memory `to` is.
    pub peer: u32,
    /// How many requests there are up to this one. It is stored last.
    pub number: u32,
}

/// # Safety
/// As for [`interpret`](super::interpret).
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn post(block: &Block<'_>, step: &Step) -> bool {
    let (params, queue) = (block.params, block.params.queue);
    // SAFETY: the caller's duty. The proxy has done with a place once it has counted its request.
    unsafe {
        step.any_source(|index, from| {
            let [start, end] = step.span();
            let (start, bytes) = (start << from.word, (end - start) << from.word);
            if bytes == 0 && !from.address.is_null() {
                return false;
            }
            let before = params.workspace.offset::<u32>(REQUESTS).increment_relaxed_gpu(u32::MAX);
            let number = before.wrapping_add(1);
            if misses(params, queue.cast(), number.wrapping_sub(LENGTH), from.name) {
                return true;
            }
            let to = step.operand(step.sources() + index);
            let place = queue.offset::<Request>(RING).at(before % LENGTH).cast::<Line>();
            place.store_relaxed_sys(cast([
                to.address.address() + start,
                from.address.address() + start,
            ]));
            place.at(1).cast::<u64>().store_relaxed_sys(bytes);
            let words: DevPtr<u32> = place.at(1).cast();
            words.at(2).store_relaxed_sys(to.word);
            words.at(3).store_release_sys(number);
            false
        })
    }
}

/// # Safety
/// As for [`post`].
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn flush(block: &Block<'_>, step: &Step) -> bool {
    let params = block.params;
    // SAFETY: the caller's duty.
    unsafe {
        thread::thread_idx_x() == 0 && {
            let requests = params.workspace.offset::<u32>(REQUESTS).load_relaxed_gpu();
            misses(params, params.queue.cast(), requests, step.operand(0).name)
        }
    }
}
