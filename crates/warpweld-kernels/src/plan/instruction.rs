//! Reads the instructions of the page of bytecode that is loaded in shared memory.
//!
//! # Safety
//! An [`Instruction`] may be used only while its page is loaded, and only with the indices of
//! operands that it has.

use bytemuck::cast;
use warpweld_simt::global::DevPtr;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{grid, hint, thread};

use super::bytecode::{CodeWord, Opcode, flags};

/// An instruction of the loaded page. Its opcode, flags and operand counts are cached in registers.
#[derive(Clone, Copy)]
pub(super) struct Instruction {
    at: SharedPtr,
    pub code: u32,
    counts: u32,
}

/// A source or a destination of an instruction, with its address resolved.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub address: DevPtr<u8>,
    /// An argument whose meaning depends on the [`Opcode`].
    pub arg: u32,
    /// The id that is reported to the host if a wait on this operand times out.
    pub wait_id: u32,
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

impl Instruction {
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn at(at: SharedPtr) -> Self {
        // SAFETY: the caller passes the position of a header in the loaded page.
        let args = unsafe { at.offset(8).load_u64() };
        Self { at, code: args as u32, counts: (args >> 32) as u32 }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn next(&self) -> Self {
        // SAFETY: a page ends with a jump, a repeat or an end, so another header follows.
        unsafe { Self::at(self.operand_ptr(self.sources() + self.destinations())) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn operand_ptr(&self, operand: u32) -> SharedPtr {
        self.at.offset((2 + operand) * CodeWord::RESOLVED_BYTES)
    }

    /// Returns the address of an operand. Sources come before destinations. The index one past the
    /// last operand may be read too, and its value is meaningless.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn address(&self, index: u32) -> DevPtr<u8> {
        // SAFETY: shared memory has room for one word beyond the page.
        DevPtr::new(unsafe { self.operand_ptr(index).load_u64() })
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn operand(&self, index: u32) -> Operand {
        // SAFETY: the caller passes the index of one of this instruction's operands.
        let [low, high, arg, wait_id] = unsafe { self.operand_ptr(index).load_line() };
        Operand { address: DevPtr::new(join(low, high)), arg, wait_id }
    }

    /// Distributes the sources among the block's threads. Returns whether `fails` returned true for
    /// one of this thread's sources.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn any_source(&self, mut fails: impl FnMut(u32, Operand) -> bool) -> bool {
        let mut index = self.thread();
        while index < self.sources() {
            hint::no_unroll();
            // SAFETY: `index` is below the number of sources.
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
        // SAFETY: `at` points to this instruction's header in the loaded page.
        unsafe { self.at.load_u64() }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn sources(&self) -> u32 {
        self.counts & 0xFFFF
    }

    /// Returns the number of sources of a move with packets, before padding.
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
        // SAFETY: the span is the word after the header, in the loaded page.
        cast(unsafe { self.at.offset(CodeWord::RESOLVED_BYTES).load_line() })
    }

    /// Returns `value`, but makes the compiler believe that it depends on `cause`.
    #[cfg_attr(gpu, inline(always))]
    pub fn after(&self, value: u32, cause: u32) -> u32 {
        hint::afresh(value, cause & self.code)
    }

    /// Returns the thread's index in a form that cannot be hoisted, so that values derived from it
    /// hold no registers during other instructions.
    #[cfg_attr(gpu, inline(always))]
    pub fn thread(&self) -> u32 {
        hint::afresh(thread::thread_idx_x(), self.code)
    }

    /// Returns the number of threads in the block, in a form that cannot be hoisted either.
    #[cfg_attr(gpu, inline(always))]
    pub fn threads(&self) -> u32 {
        hint::afresh(thread::block_dim_x(), self.code)
    }

    /// Waits for the previous kernel, if this is the block's first instruction. Each instruction calls this
    /// just before it touches device memory, so that its decoding overlaps with that kernel.
    #[cfg_attr(gpu, inline(always))]
    pub fn wait_if_first(&self) {
        if self.has(flags::BEGINS_HANDSHAKE) {
            grid::wait_for_predecessor();
        }
    }
}
