//! Moves that read or write packets. A thread takes one packet at a time: `WORDS` words of data,
//! each in an indivisible 64 bits with the call's flag.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use bytemuck::cast;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::opaque;
use warpweld_simt::{hint, thread};

use super::block::{Block, Step, join};
use super::watch::Watch;
use super::{Operator, flags};

/// The most sources that a thread polls at once.
const MOST_POLLED: usize = 8;
const NOBODY: u32 = u32::MAX;
/// Marks the address of a run of packets.
pub const IS_PACKETS: u64 = 1;

/// Tells whether a wait failed. Such a thread stores nothing more.
#[inline(always)]
pub(super) unsafe fn run(block: &Block<'_>, step: &Step) -> bool {
    // SAFETY: see the module.
    unsafe {
        match (block.params.narrow_packets != 0, step.sources()) {
            (false, 1) => walk::<2, 1>(block, step),
            (false, 2) => walk::<2, 2>(block, step),
            (false, 3 | 4) => walk::<2, 4>(block, step),
            (false, _) => walk::<2, MOST_POLLED>(block, step),
            (true, 1) => walk::<1, 1>(block, step),
            (true, _) => walk::<1, MOST_POLLED>(block, step),
        }
    }
}

/// With `POLLED` at 1 there is one source, whose bits are kept. Below the most, there are more than
/// half that many.
#[inline(always)]
unsafe fn walk<const WORDS: usize, const POLLED: usize>(block: &Block<'_>, step: &Step) -> bool {
    let payload = 4 * WORDS as u32;
    // SAFETY: see the module.
    unsafe {
        let [start, end] = step.span();
        let mut at = start + u64::from(step.thread() * payload);
        while at < end {
            hint::no_unroll();
            let (operator, identity) = Operator::split(step.value());
            let (mut words, mut first) = ([identity; WORDS], 0);
            loop {
                hint::no_unroll();
                let mut watch = Watch::new();
                let terms = loop {
                    hint::no_unroll();
                    let (terms, late) = poll::<WORDS, POLLED>(
                        block,
                        step,
                        if POLLED < MOST_POLLED { 0 } else { watch.afresh(first) },
                        at,
                    );
                    if late == NOBODY {
                        break terms;
                    }
                    if watch.gives_up(block.params, || {
                        step.operand((first + late).min(step.sources() - 1)).name
                    }) {
                        return true;
                    }
                };
                if POLLED == 1 {
                    words = terms[0];
                } else {
                    operator.fold(&mut words, &terms);
                }
                first += POLLED as u32;
                if POLLED < MOST_POLLED || first >= step.sources() {
                    break;
                }
            }
            if step.has(flags::FENCED) {
                thread::system_fence();
            }
            scatter(block, step, at, words);
            at += u64::from(step.threads() * payload);
        }
    }
    false
}

/// The data of the sources from `first` on, and one that lacks its flag. Past the last source the
/// data is the operator's identity.
///
/// A plain source is loaded as if it were a packet, along with a neighbour's data, and the last
/// source stands in for those past it. So no branch comes between the loads, and all are in flight
/// together.
#[inline(always)]
unsafe fn poll<const WORDS: usize, const POLLED: usize>(
    block: &Block<'_>,
    step: &Step,
    first: u32,
    at: u64,
) -> ([[u32; WORDS]; POLLED], u32) {
    let (payload, last) = (4 * WORDS as u64, step.sources() - 1);
    let is_given =
        |index| index <= POLLED / 2 && POLLED < MOST_POLLED || first + index as u32 <= last;
    let source = |index| if is_given(index) { first + index as u32 } else { last };
    let (mut loaded, mut packets) = ([[0; 4]; POLLED], 0);
    for index in 0..POLLED {
        // SAFETY: see the module.
        unsafe {
            let run = step.address(source(index));
            let mark = run.address() as u32 & IS_PACKETS as u32;
            packets = opaque(packets | mark << index);
            let from = run.offset::<u64>(if mark != 0 {
                (2 * at).wrapping_sub(IS_PACKETS)
            } else {
                at & !payload
            });
            loaded[index] = match WORDS {
                1 => cast([from.load_relaxed_sys(), 0]),
                _ => from.cast::<Line>().load_relaxed_sys(),
            };
        }
    }
    // SAFETY: see the module.
    let (_, identity) = Operator::split(unsafe { step.value() });
    let (mut terms, mut late) = ([[identity; WORDS]; POLLED], NOBODY);
    for index in 0..POLLED {
        let (line, is_packet) = (loaded[index], packets >> index & 1 != 0);
        let unflagged = (line[1] != block.flag) | (line[2 * WORDS - 1] != block.flag);
        late = if is_packet & unflagged { index as u32 } else { late };
        for word in 0..WORDS {
            // LLVM would choose between the words' addresses, which puts them on the stack.
            let [lower, upper] = [opaque(line[word]), opaque(line[WORDS + word])];
            let plain = if at & payload == 0 { lower } else { upper };
            let term = if is_packet { line[2 * word] } else { plain };
            terms[index][word] = if is_given(index) { term } else { identity };
        }
    }
    (terms, late)
}

/// Plain data is stored strongly too, because a neighbour may be loading it.
#[inline(always)]
unsafe fn scatter<const WORDS: usize>(
    block: &Block<'_>,
    step: &Step,
    at: u64,
    words: [u32; WORDS],
) {
    let (low, high) = (words[0], words[WORDS - 1]);
    // SAFETY: see the module.
    unsafe {
        let mut next = step.address(step.sources());
        for destination in 1..step.destinations() + 1 {
            hint::no_unroll();
            let (run, is_packet) = (next, next.address() & IS_PACKETS != 0);
            next = step.address(step.sources() + destination);
            let to: DevPtr<u8> =
                run.offset(if is_packet { (2 * at).wrapping_sub(IS_PACKETS) } else { at });
            match (WORDS, is_packet) {
                (1, false) => to.cast::<u32>().store_relaxed_sys(low),
                (1, true) => to.cast::<u64>().store_relaxed_sys(join(low, block.flag)),
                (_, false) => to.cast::<u64>().store_relaxed_sys(join(low, high)),
                (_, true) => {
                    to.cast::<Line>().store_relaxed_sys([low, block.flag, high, block.flag])
                }
            }
        }
    }
}

/// Clears a half after its last use before the flag wraps, so that no old flag can come round again.
/// The whole block calls this, and is told whether it was left to another.
#[inline(always)]
pub(super) unsafe fn sweep(step: &Step) -> bool {
    let (leader, others) = (thread::thread_idx_x() == 0, thread::grid_dim_x() - 1);
    // SAFETY: see the module.
    unsafe {
        let (arrivals, half) = (step.address(0).cast::<u32>(), step.address(1));
        if !thread::sync_threads_or(leader && arrivals.increment_acq_rel_gpu(others) == others) {
            return true;
        }
        let mut at = u64::from(step.thread()) * size_of::<Line>() as u64;
        while at < step.span()[1] {
            hint::no_unroll();
            half.offset::<Line>(at).store_relaxed_sys([0; 4]);
            at += u64::from(step.threads()) * size_of::<Line>() as u64;
        }
    }
    false
}
