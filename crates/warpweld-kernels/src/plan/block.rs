//! A block's state, and the page of steps in its shared memory.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use bytemuck::cast;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{arch, hint, thread};

use super::{CALLS_STRIDE, Cell, Opcode, PlanParams, Slot, TRACED_ROUNDS, flags};

pub(super) struct Block<'a> {
    pub params: &'a PlanParams,
    /// Of this call's packets. It is known once a page is staged, and 0 if an earlier call has failed.
    pub flag: u32,
    /// Of the pipeline, and 0 outside one.
    round: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Step {
    at: SharedPtr,
    code: u32,
    counts: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub address: DevPtr<u8>,
    pub word: u32,
    pub name: u32,
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn place_of(slot: Slot) -> SharedPtr {
    SharedPtr::base().offset(slot.0 * Slot::BYTES)
}

impl<'a> Block<'a> {
    /// Counts the call, and fills the slots.
    ///
    /// The last call has counted itself, even if it still runs, because it let this one start only
    /// afterwards. So the flag costs no time once the kernel before has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn begin(params: &'a PlanParams) -> Self {
        let block = Self { params, flag: 0, round: 0 };
        // The first threads are loading the page meanwhile.
        if thread::thread_idx_x() + 1 == thread::block_dim_x() {
            let calls = params.calls.offset::<u32>(CALLS_STRIDE * u64::from(thread::block_idx_x()));
            // SAFETY: see the module.
            unsafe {
                let count = calls.increment_relaxed_gpu(params.last_call);
                let poisoned = params.header.is_poisoned();
                for slot in 0..Slot::GIVEN {
                    block.set_slot(Slot(slot as u32), params.slots[slot]);
                }
                block.set_slot(Slot::FLAG, if poisoned { 0 } else { count + 1 }.into());
            }
        }
        block
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn slot(&self, slot: Slot) -> u64 {
        // SAFETY: see the module.
        unsafe { place_of(slot).load_u64() }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn set_slot(&self, slot: Slot, value: u64) {
        // SAFETY: see the module.
        unsafe { place_of(slot).store_u64(value) }
    }

    /// Whether this is the last use of its half of the packets before the flag wraps.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_wrapping(&self) -> bool {
        self.flag >= self.params.last_call
    }

    /// Whether the switch does this step, or the one that this stands in for.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn switches(&self, step: &Step) -> bool {
        let needs = step.code & (flags::SWITCH_STORES | flags::SWITCH_SUMS);
        // SAFETY: see the module.
        arch::has_sm90() && needs != 0 && unsafe { self.slot(Slot::SWITCH) } as u32 & needs == needs
    }

    /// Replaces the page in shared memory, and gives its first step. The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stage(&mut self, page: u32) -> Step {
        let PlanParams { pages, page_cells, page_offset, .. } = *self.params;
        let (staged, mut first) = (SharedPtr::base().offset(page_offset), 0);
        // SAFETY: see the module. Past the first barrier the slots are filled, and the old page is
        // read no more.
        unsafe {
            loop {
                hint::no_unroll();
                let index = first + hint::afresh(thread::thread_idx_x(), page);
                let (from, wanted) =
                    (pages.at(page * page_cells + index).cast::<Line>(), index < page_cells);
                let cell = [from.load_if(wanted), from.at(1).load_if(wanted)];
                thread::sync_threads();
                self.flag = self.slot(Slot::FLAG) as u32;
                if wanted {
                    staged.offset(index * Cell::STAGED_BYTES).store_line(self.resolve(cast(cell)));
                }
                first += thread::block_dim_x();
                if first >= page_cells {
                    thread::sync_threads();
                    return Step::at(staged);
                }
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn resolve(&self, Cell { value, words, slot, chunks, stride }: Cell) -> Line {
        let (bytes, words) =
            (u64::from(chunks) * self.params.chunk_bytes, join(words[0], words[1]));
        if slot != Slot::SPAN {
            let half = if self.flag & 1 == 0 { stride } else { 0 };
            // SAFETY: see the module.
            return cast([value + unsafe { self.slot(slot) } + bytes + half, words]);
        }
        let skipped = u64::from(self.round) * stride;
        let lines = bytes.saturating_sub(skipped).min(stride) / size_of::<Line>() as u64;
        let edge = |fraction: u64| {
            let before = (u128::from(2 * lines) * u128::from(fraction)) >> 64;
            skipped + before as u64 * size_of::<Line>() as u64
        };
        cast([edge(value), edge(words)])
    }

    /// Ends a round, and gives the next page.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn repeat(&mut self, step: &Step) -> u32 {
        // SAFETY: see the module.
        let (unit, [bytes, pages]) = unsafe { (step.value(), step.span()) };
        let again = u64::from(self.round + 1) * unit < bytes;
        self.round = if again { self.round + 1 } else { 0 };
        (if again { pages } else { pages >> 32 }) as u32
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn stamp(&self, step: &Step) {
        if thread::thread_idx_x() == 0 && self.round < TRACED_ROUNDS {
            // SAFETY: see the module.
            unsafe {
                let to = DevPtr::<Line>::new(step.value() + u64::from(self.round) * step.span()[0]);
                to.store(cast([thread::global_timer(), self.flag.into()]));
            }
        }
    }
}

impl Step {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn at(at: SharedPtr) -> Self {
        // SAFETY: see the module.
        let words = unsafe { at.offset(8).load_u64() };
        Self { at, code: words as u32, counts: (words >> 32) as u32 }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn next(&self) -> Self {
        // SAFETY: a page ends with a step that leaves it.
        unsafe { Self::at(self.place_of(self.sources() + self.destinations())) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn place_of(&self, operand: u32) -> SharedPtr {
        self.at.offset((2 + operand) * Cell::STAGED_BYTES)
    }

    /// Sources come first. The one past the last can be read too, and means nothing.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn address(&self, index: u32) -> DevPtr<u8> {
        // SAFETY: see the module.
        DevPtr::new(unsafe { self.place_of(index).load_u64() })
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn operand(&self, index: u32) -> Operand {
        // SAFETY: see the module.
        let [low, high, word, name] = unsafe { self.place_of(index).load_line() };
        Operand { address: DevPtr::new(join(low, high)), word, name }
    }

    /// Deals the sources out among the block's threads, and tells whether `fails` did for any.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn any_source(&self, mut fails: impl FnMut(u32, Operand) -> bool) -> bool {
        let mut index = self.thread();
        while index < self.sources() {
            hint::no_unroll();
            // SAFETY: see the module.
            if fails(index, unsafe { self.operand(index) }) {
                return true;
            }
            index += thread::block_dim_x();
        }
        false
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn opcode(&self) -> Opcode {
        Opcode::of(self.code)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn has(&self, flag: u32) -> bool {
        self.code & flag != 0
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn value(&self) -> u64 {
        // SAFETY: see the module.
        unsafe { self.at.load_u64() }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn sources(&self) -> u32 {
        self.counts & 0xFFFF
    }

    /// How many of the sources of a move with packets count.
    #[cfg_attr(gpu, inline(always))]
    pub fn terms(&self) -> u32 {
        self.code >> flags::TERMS_SHIFT
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn destinations(&self) -> u32 {
        self.counts >> 16
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn span(&self) -> [u64; 2] {
        // SAFETY: see the module.
        cast(unsafe { self.at.offset(Cell::STAGED_BYTES).load_line() })
    }

    /// `value`, as if it followed from `cause`.
    #[cfg_attr(gpu, inline(always))]
    pub fn after(&self, value: u32, cause: u32) -> u32 {
        hint::afresh(value, cause & self.code)
    }

    /// This thread's index. What follows from it takes no registers during other steps.
    #[cfg_attr(gpu, inline(always))]
    pub fn thread(&self) -> u32 {
        hint::afresh(thread::thread_idx_x(), self.code)
    }

    /// The block's width, likewise.
    #[cfg_attr(gpu, inline(always))]
    pub fn threads(&self) -> u32 {
        hint::afresh(thread::block_dim_x(), self.code)
    }
}
