//! Moves that read or write packets. A thread takes one packet at a time: `WORDS` words of data,
//! each in an indivisible 64 bits with the call's flag.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use bytemuck::cast;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::opaque;
use warpweld_simt::{arch, hint, thread};

use super::block::{Block, Step, join};
use super::watch::Watch;
use super::{Operator, flags};

/// The most sources that a thread polls at once.
const MOST_POLLED: usize = 8;
/// Marks the address of a run of packets.
pub const IS_PACKETS: u64 = 1;

/// How many sources a step lists if it has this many. The last one is repeated to fill the list.
pub fn padded_sources(terms: usize) -> usize {
    terms.next_multiple_of(terms.next_power_of_two().min(MOST_POLLED))
}

/// Tells whether a wait failed. Such a thread stores nothing more.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run(block: &Block<'_>, step: &Step) -> bool {
    // SAFETY: see the module.
    unsafe {
        match block.params.narrow_packets {
            0 => of_width::<2>(block, step),
            _ => of_width::<1>(block, step),
        }
    }
}

#[cfg_attr(gpu, inline(always))]
unsafe fn of_width<const WORDS: usize>(block: &Block<'_>, step: &Step) -> bool {
    // SAFETY: see the module.
    unsafe {
        match step.sources() {
            1 => walk::<WORDS, 1>(block, step),
            2 => walk::<WORDS, 2>(block, step),
            4 => walk::<WORDS, 4>(block, step),
            _ => walk::<WORDS, MOST_POLLED>(block, step),
        }
    }
}

/// A lone source keeps its bits.
#[cfg_attr(gpu, inline(always))]
unsafe fn walk<const WORDS: usize, const POLLED: usize>(block: &Block<'_>, step: &Step) -> bool {
    let payload = 4 * WORDS as u32;
    // SAFETY: see the module.
    unsafe {
        let [start, mut end] = step.span();
        let mut at = start + u64::from(step.thread() * payload);
        while at < end {
            hint::no_unroll();
            let (mut words, mut first) = ([0; WORDS], 0);
            loop {
                hint::no_unroll();
                let mut watch = Watch::new();
                let polled = loop {
                    hint::no_unroll();
                    let polled = Polled::<WORDS, POLLED>::load(step, first, at);
                    // Unless every test needs the last load, the assembler tests some before it.
                    // On `sm_80` it does not, and has no register to spare.
                    let late = polled.late(match POLLED {
                        MOST_POLLED if arch::has_sm90() => {
                            step.after(block.flag, polled.lines[POLLED - 1][1])
                        }
                        _ => block.flag,
                    });
                    if late == 0 {
                        break polled;
                    }
                    if watch
                        .gives_up(block.params, || step.operand(first + late.trailing_zeros()).name)
                    {
                        return true;
                    }
                };
                let (operator, identity) = Operator::split(step.value());
                let terms = polled.terms(at, step.terms() - first, identity);
                if POLLED == 1 {
                    words = terms[0];
                    break;
                }
                words = if first == 0 { [identity; WORDS] } else { words };
                operator.fold(&mut words, &terms);
                first += POLLED as u32;
                if POLLED < MOST_POLLED || first >= step.sources() {
                    break;
                }
            }
            if step.has(flags::FENCED) {
                thread::system_fence();
            }
            // Read again, so that it takes no registers from the polls.
            end = step.span()[1];
            scatter(block, step, at, words);
            at += u64::from(step.threads() * payload);
        }
    }
    false
}

/// What one look at some sources has found.
struct Polled<const WORDS: usize, const POLLED: usize> {
    lines: [Line; POLLED],
    /// A bit for each source that is packets.
    packets: u32,
}

impl<const WORDS: usize, const POLLED: usize> Polled<WORDS, POLLED> {
    const PAYLOAD: u64 = 4 * WORDS as u64;

    /// A plain source is loaded as if it were a packet, along with a neighbour's data. So no branch
    /// comes between the loads, and all are in flight together.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(step: &Step, first: u32, at: u64) -> Self {
        let (mut lines, mut packets) = ([[0; 4]; POLLED], 0);
        for index in 0..POLLED {
            // SAFETY: see the module.
            unsafe {
                let run = step.address(first + index as u32);
                let mark = run.address() as u32 & IS_PACKETS as u32;
                packets = opaque(packets | mark << index);
                // Rounding down also takes the mark off.
                let from =
                    DevPtr::<u64>::new((run.address() + (at << mark)) & !(2 * Self::PAYLOAD - 1));
                lines[index] = match WORDS {
                    1 => cast([from.load_relaxed_sys(), 0]),
                    _ => from.cast::<Line>().load_relaxed_sys(),
                };
            }
        }
        Self { lines, packets }
    }

    /// A bit for each packet that lacks the flag.
    #[cfg_attr(gpu, inline(always))]
    fn late(&self, flag: u32) -> u32 {
        let mut unflagged = 0;
        for index in 0..POLLED {
            let line = self.lines[index];
            unflagged |= u32::from((line[1] ^ flag) | (line[2 * WORDS - 1] ^ flag) != 0) << index;
        }
        unflagged & self.packets
    }

    /// The data. Past `count` sources it is the operator's identity.
    #[cfg_attr(gpu, inline(always))]
    fn terms(&self, at: u64, count: u32, identity: u32) -> [[u32; WORDS]; POLLED] {
        let mut terms = [[identity; WORDS]; POLLED];
        for index in 0..POLLED {
            let is_given = index <= POLLED / 2 && POLLED < MOST_POLLED || (index as u32) < count;
            for word in 0..WORDS {
                // LLVM would choose between the words' addresses, which puts them on the stack.
                let line = self.lines[index];
                let [lower, upper] = [opaque(line[word]), opaque(line[WORDS + word])];
                let plain = if at & Self::PAYLOAD == 0 { lower } else { upper };
                let term = if self.packets >> index & 1 != 0 { line[2 * word] } else { plain };
                terms[index][word] = if is_given { term } else { identity };
            }
        }
        terms
    }
}

/// Plain data is stored strongly too, because a neighbour may be loading it.
#[cfg_attr(gpu, inline(always))]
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
#[cfg_attr(gpu, inline(always))]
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
