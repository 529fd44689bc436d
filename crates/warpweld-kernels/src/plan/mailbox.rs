//! Exchanges the addresses of the ranks' inputs and outputs, which may change with every call.
//!
//! The owner of a buffer writes two packets into the reader's mailbox: the buffer's address as the
//! reader maps it, and its [location](Var::LOCATION).
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract, with an instruction of the matching opcode from the loaded page.

use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::thread;

use super::block::BlockState;
use super::bytecode::Var;
use super::deadline::Deadline;
use super::instruction::{Instruction, Operand, join};

/// The size of a mailbox.
pub const MAILBOX_BYTES: u64 = 64;

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn send_addresses(block: &BlockState<'_>, inst: &Instruction) {
    // SAFETY: each source is a mailbox in a mapped workspace, and the host gives a table of all
    // ranks for every buffer that peers access.
    unsafe {
        inst.any_source(|_, Operand { address, arg, .. }| {
            let location = block.var(Var::LOCATION.plus(arg % 2));
            let views = DevPtr::<u64>::new(block.var(Var::PEER_MAPPINGS.plus(arg % 2)));
            let mapped_at = views.at(arg / 2).load() + location % (1 << Var::OFFSET_BITS);
            let message = [mapped_at, location];
            for part in 0..message.len() {
                let packet =
                    [message[part] as u32, block.flag, (message[part] >> 32) as u32, block.flag];
                address.cast::<Line>().at(part as u32).store_relaxed_sys(packet);
            }
            false
        });
    }
}

/// Waits for the peers' addresses, and returns whether a wait failed. All threads of the block must
/// call this together.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn receive_addresses(block: &BlockState<'_>, inst: &Instruction) -> bool {
    let mut locations_differ = false;
    // SAFETY: each source is a mailbox in this rank's workspace, and shared memory has a pair of
    // variables for each rank.
    unsafe {
        let failed = inst.any_source(|_, Operand { address, arg, wait_id }| {
            let mut deadline = Deadline::new();
            let [mapped_at, location] = loop {
                let read = |part| address.cast::<Line>().at(part).load_relaxed_sys();
                let [a, b] = [read(0), read(1)];
                if [a[1], a[3], b[1], b[3]].iter().all(|&flag| flag == block.flag) {
                    break [join(a[0], a[2]), join(b[0], b[2])];
                }
                if deadline.has_expired(block.params, || wait_id) {
                    return true;
                }
            };
            block.set_var(Var::PEERS.plus(arg), mapped_at);
            locations_differ |= location != block.var(Var::LOCATION.plus(arg % 2));
            false
        });
        // A multicast address reaches the same location on every rank, so NVLS is off if the
        // buffers' locations differ.
        if thread::sync_threads_or(locations_differ) && thread::thread_idx_x() == 0 {
            block.set_var(Var::NVLS, 0);
        }
        failed
    }
}
