//! The instructions of port channels, which send requests to the host's proxy thread.

use bytemuck::cast;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::thread;

use super::block::BlockState;
use super::deadline::wait_fails;
use super::instruction::Instruction;
use super::params::REQUESTS;
use super::queue::{LENGTH, RING, Request};

/// Queues a request for each source, and returns whether a wait for a free entry failed.
///
/// # Safety
/// The launch contract of [`interpret`](super::interpret) must hold, and `inst` must be a `POST`.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn post(block: &BlockState<'_>, inst: &Instruction) -> bool {
    let (params, queue) = (block.params, block.params.queue);
    // SAFETY: an executor that posts has a live queue. An entry is overwritten only after the proxy
    // has counted its previous request as complete.
    unsafe {
        inst.any_source(|index, from| {
            let [start, end] = inst.span();
            let (start, bytes) = (start << from.arg, (end - start) << from.arg);
            if bytes == 0 && !from.address.is_null() {
                return false;
            }
            let before = params.workspace.offset::<u32>(REQUESTS).increment_relaxed_gpu(u32::MAX);
            let number = before.wrapping_add(1);
            if wait_fails(params, queue.cast(), number.wrapping_sub(LENGTH), from.wait_id) {
                return true;
            }
            let to = inst.operand(inst.sources() + index);
            let entry = queue.offset::<Request>(RING).at(before % LENGTH).cast::<Line>();
            entry.store_relaxed_sys(cast([
                to.address.address() + start,
                from.address.address() + start,
            ]));
            entry.at(1).cast::<u64>().store_relaxed_sys(bytes);
            let words: DevPtr<u32> = entry.at(1).cast();
            words.at(2).store_relaxed_sys(to.arg);
            words.at(3).store_release_sys(number);
            false
        })
    }
}

/// Waits until all of this rank's requests have completed, and returns whether that wait failed.
///
/// # Safety
/// The launch contract of [`interpret`](super::interpret) must hold, and `inst` must be a `FLUSH`.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn flush(block: &BlockState<'_>, inst: &Instruction) -> bool {
    let params = block.params;
    // SAFETY: the host compiles a flush only if there is a queue, and gives it one operand.
    unsafe {
        thread::thread_idx_x() == 0 && {
            let requests = params.workspace.offset::<u32>(REQUESTS).load_relaxed_gpu();
            wait_fails(params, params.queue.cast(), requests, inst.operand(0).wait_id)
        }
    }
}
