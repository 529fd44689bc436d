//! How a rank learns where a peer's input or output lies in this call.
//!
//! The peer sends it a letter of two packets: the buffer's address as the reader sees it, and its place.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::thread;

use super::Slot;
use super::block::{Block, Operand, Step, join};
use super::watch::Watch;

/// The room for a letter.
pub const LETTER_BYTES: u64 = 64;

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn announce(block: &Block<'_>, step: &Step) {
    // SAFETY: see the module.
    unsafe {
        step.any_source(|_, Operand { address, word, .. }| {
            let place = block.slot(Slot::PLACE.plus(word % 2));
            let views = DevPtr::<u64>::new(block.slot(Slot::VIEWS.plus(word % 2)));
            let seen_at = views.at(word / 2).load() + place % (1 << Slot::OFFSET_BITS);
            let letter = [seen_at, place];
            for part in 0..letter.len() {
                let packet =
                    [letter[part] as u32, block.flag, (letter[part] >> 32) as u32, block.flag];
                address.cast::<Line>().at(part as u32).store_relaxed_sys(packet);
            }
            false
        });
    }
}

/// The whole block calls this. It tells whether a wait failed.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn locate(block: &Block<'_>, step: &Step) -> bool {
    let mut misplaced = false;
    // SAFETY: see the module.
    unsafe {
        let failed = step.any_source(|_, Operand { address, word, name }| {
            let mut watch = Watch::new();
            let [seen_at, place] = loop {
                let read = |part| address.cast::<Line>().at(part).load_relaxed_sys();
                let [a, b] = [read(0), read(1)];
                if [a[1], a[3], b[1], b[3]].iter().all(|&flag| flag == block.flag) {
                    break [join(a[0], a[2]), join(b[0], b[2])];
                }
                if watch.gives_up(block.params, || name) {
                    return true;
                }
            };
            block.set_slot(Slot::PEERS.plus(word), seen_at);
            misplaced |= place != block.slot(Slot::PLACE.plus(word % 2));
            false
        });
        // A multicast address stands for the same place on every rank.
        if thread::sync_threads_or(misplaced) && thread::thread_idx_x() == 0 {
            block.set_slot(Slot::SWITCH, 0);
        }
        failed
    }
}
