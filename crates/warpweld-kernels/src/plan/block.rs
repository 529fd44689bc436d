//! The state of a thread block in the interpreter: the per-call variables and the current page of
//! bytecode, both in shared memory.
//!
//! # Safety
//! The unsafe functions here must be called from [`interpret`](super::interpret), under its launch
//! contract. That contract provides shared memory for every variable and for one page.

use bytemuck::cast;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{arch, hint, thread};

use super::bytecode::{CodeWord, Var, flags};
use super::instruction::{Instruction, join};
use super::params::{CALLS_STRIDE, PlanParams, TRACED_ROUNDS};

pub(super) struct BlockState<'a> {
    pub params: &'a PlanParams,
    /// The flag of this call's packets. It is known once a page is loaded, and is 0 if an earlier
    /// call has failed.
    pub flag: u32,
    /// The current round of the pipeline, or 0 outside a pipeline.
    round: u32,
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn var_ptr(var: Var) -> SharedPtr {
    SharedPtr::base().offset(var.0 * Var::BYTES)
}

impl<'a> BlockState<'a> {
    /// Increments this block's count of calls, and initialises the variables.
    ///
    /// The previous call has already counted itself, even if it is still running, because it let
    /// this kernel start only afterwards. So computing the flag overlaps the previous kernel.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn begin(params: &'a PlanParams) -> Self {
        let block = Self { params, flag: 0, round: 0 };
        // The last thread does this, while the first threads load the page.
        if thread::thread_idx_x() + 1 == thread::block_dim_x() {
            let calls = params.calls.offset::<u32>(CALLS_STRIDE * u64::from(thread::block_idx_x()));
            // SAFETY: the workspace has a count for each block, the header is live, and shared
            // memory has room for every variable.
            unsafe {
                let count = calls.increment_relaxed_gpu(params.last_call);
                let poisoned = params.header.is_poisoned();
                for var in 0..Var::FROM_HOST {
                    block.set_var(Var(var as u32), params.vars[var]);
                }
                block.set_var(Var::FLAG, if poisoned { 0 } else { count + 1 }.into());
            }
        }
        block
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn var(&self, var: Var) -> u64 {
        // SAFETY: shared memory has room for every variable that the bytecode names.
        unsafe { var_ptr(var).load_u64() }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn set_var(&self, var: Var, value: u64) {
        // SAFETY: shared memory has room for every variable that the bytecode names.
        unsafe { var_ptr(var).store_u64(value) }
    }

    /// Returns whether this call is the last to use its half of the packet buffer before the flag
    /// wraps.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_wrapping(&self) -> bool {
        self.flag >= self.params.last_call
    }

    /// Returns whether NVLS performs this move. The answer is the same for a `MOVE_NVLS`
    /// instruction and for the unicast fallback that follows it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn uses_nvls(&self, inst: &Instruction) -> bool {
        let needs = inst.code & (flags::NVLS_STORE | flags::NVLS_REDUCE);
        // SAFETY: `begin` has initialised the variable, before the barrier that loaded the page.
        arch::has_sm90() && needs != 0 && unsafe { self.var(Var::NVLS) } as u32 & needs == needs
    }

    /// Loads a page of bytecode into shared memory, and returns its first instruction. All threads
    /// of the block must call this together.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_page(&mut self, page: u32) -> Instruction {
        let PlanParams { bytecode, page_words, page_offset, .. } = *self.params;
        let (loaded, mut first) = (SharedPtr::base().offset(page_offset), 0);
        // SAFETY: the bytecode has this page, and shared memory has room for it. After the first
        // barrier the variables are initialised, and no thread reads the old page.
        unsafe {
            loop {
                hint::no_unroll();
                let index = first + hint::afresh(thread::thread_idx_x(), page);
                let (from, wanted) =
                    (bytecode.at(page * page_words + index).cast::<Line>(), index < page_words);
                let code_word = [from.load_if(wanted), from.at(1).load_if(wanted)];
                thread::sync_threads();
                self.flag = self.var(Var::FLAG) as u32;
                if wanted {
                    loaded
                        .offset(index * CodeWord::RESOLVED_BYTES)
                        .store_line(self.resolve(cast(code_word)));
                }
                first += thread::block_dim_x();
                if first >= page_words {
                    thread::sync_threads();
                    return Instruction::at(loaded);
                }
            }
        }
    }

    /// Turns a code word into the 16 bytes that this call uses, as [`CodeWord`] describes.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn resolve(&self, CodeWord { value, args, var, chunks, stride }: CodeWord) -> Line {
        let (bytes, args) = (u64::from(chunks) * self.params.chunk_bytes, join(args[0], args[1]));
        if var != Var::SPAN {
            let half = if self.flag & 1 == 0 { stride } else { 0 };
            // SAFETY: the host names only variables that exist, and `var` is not the span marker.
            return cast([value + unsafe { self.var(var) } + bytes + half, args]);
        }
        let skipped = u64::from(self.round) * stride;
        let lines = bytes.saturating_sub(skipped).min(stride) / size_of::<Line>() as u64;
        let edge = |fraction: u64| {
            let before = (u128::from(2 * lines) * u128::from(fraction)) >> 64;
            skipped + before as u64 * size_of::<Line>() as u64
        };
        cast([edge(value), edge(args)])
    }

    /// Ends a round of a pipeline, and returns the page to load next.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn repeat(&mut self, inst: &Instruction) -> u32 {
        // SAFETY: every instruction of the loaded page has a header and a span.
        let (unit, [bytes, pages]) = unsafe { (inst.value(), inst.span()) };
        let again = u64::from(self.round + 1) * unit < bytes;
        self.round = if again { self.round + 1 } else { 0 };
        (if again { pages } else { pages >> 32 }) as u32
    }

    /// Records the time and the call's flag in the trace.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn timestamp(&self, inst: &Instruction) {
        if thread::thread_idx_x() == 0 && self.round < TRACED_ROUNDS {
            // SAFETY: the trace buffer has an entry for this instruction in each traced round.
            unsafe {
                let to = DevPtr::<Line>::new(inst.value() + u64::from(self.round) * inst.span()[0]);
                to.store(cast([thread::global_timer(), self.flag.into()]));
            }
        }
    }
}
