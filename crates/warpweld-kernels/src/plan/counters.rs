//! Signals, semaphores and barriers. Counts only increase, so nothing is reset between calls.
//!
//! Only plain stores cross a link, because PCIe may lack atomics. The sender increments a local
//! counter, and stores its new value in the receiver's counter.
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract, with an instruction of the matching opcode from the loaded page. Each returns whether
//! a wait of this thread failed.

use warpweld_simt::thread;

use super::block::BlockState;
use super::bytecode::flags;
use super::deadline::wait_fails;
use super::instruction::{Instruction, Operand};

/// The size of a counter. Its first word is the number of signals that have arrived.
pub const COUNTER_BYTES: u64 = 128;
/// The offset of the number of signals that waits have claimed, or of blocks that have reached a
/// barrier.
const CLAIMED: u64 = 32;
/// The offset of the number of signals that this end has begun to send.
const BEGUN: u64 = 64;
/// The offset of the number of signals that this end has sent. It is kept only if blocks share the
/// counter.
const SENT: u64 = 96;

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn signal(block: &BlockState<'_>, inst: &Instruction) -> bool {
    // SAFETY: each source is a counter in a mapped workspace, and its argument is the offset of a
    // counter in this rank's workspace.
    unsafe {
        inst.any_source(|_, Operand { address, arg, wait_id }| {
            let (own, is_shared) = (block.params.workspace.at(arg & !1), arg & 1 != 0);
            let before = own.offset::<u32>(BEGUN).increment_relaxed_gpu(u32::MAX);
            // Blocks that share a counter store in turn, or a lower count could overwrite a higher
            // one.
            if is_shared && wait_fails(block.params, own.offset(SENT), before, wait_id) {
                return true;
            }
            if inst.has(flags::RELAXED) {
                address.cast::<u32>().store_relaxed_sys(before.wrapping_add(1));
            } else {
                address.cast::<u32>().store_release_sys(before.wrapping_add(1));
            }
            if is_shared {
                own.offset::<u32>(SENT).store_release_sys(before.wrapping_add(1));
            }
            false
        })
    }
}

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn wait(block: &BlockState<'_>, inst: &Instruction) -> bool {
    // SAFETY: each source is a counter in this rank's workspace.
    unsafe {
        inst.any_source(|_, Operand { address, arg: initial, wait_id }| {
            let before = address.offset::<u32>(CLAIMED).increment_relaxed_gpu(u32::MAX);
            wait_fails(
                block.params,
                address.cast(),
                before.wrapping_add(1).wrapping_sub(initial),
                wait_id,
            )
        })
    }
}

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn barrier(block: &BlockState<'_>, inst: &Instruction) -> bool {
    if thread::thread_idx_x() != 0 {
        return false;
    }
    // SAFETY: the source is a counter in this rank's workspace. The barrier's generation cannot
    // advance before this block has arrived.
    unsafe {
        let Operand { address, arg: blocks, wait_id } = inst.operand(0);
        let generation = address.cast::<u32>().load_relaxed_gpu().wrapping_add(1);
        if address.offset::<u32>(CLAIMED).increment_acq_rel_gpu(blocks - 1) != blocks - 1 {
            return wait_fails(block.params, address.cast(), generation, wait_id);
        }
        address.cast::<u32>().store_release_sys(generation);
    }
    false
}
