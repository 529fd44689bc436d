//! Coroutine stacks, pooled for the life of the process because mapping one costs more than
//! running most threads.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Mutex;

use corosensei::stack::StackPointer;
use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap_anonymous, mprotect};

use super::lock::lock;

/// Most of a stack is never touched. The size allows for unoptimised kernels and for a panic's
/// backtrace.
const STACK_BYTES: usize = 512 << 10;
const STACKS_PER_SLAB: usize = 256;
/// A guard page costs two of Linux's 65,530 mappings, so only this many stacks get one. The rest
/// run the same kernels, so an overflow still shows.
const GUARDED_STACKS: usize = 16_384;

pub(crate) struct Stack {
    limit: NonZeroUsize,
    base: NonZeroUsize,
}

// SAFETY: the range is 16-byte aligned, writable, never unmapped and lent to one owner at a time.
// See `GUARDED_STACKS` for the guard page.
unsafe impl corosensei::stack::Stack for Stack {
    fn base(&self) -> StackPointer {
        self.base
    }

    fn limit(&self) -> StackPointer {
        self.limit
    }
}

struct Pool {
    free: Vec<Stack>,
    mapped: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { free: Vec::new(), mapped: 0 });

pub(crate) fn take(count: usize) -> io::Result<Vec<Stack>> {
    let mut pool = lock(&POOL);
    while pool.free.len() < count {
        pool.grow()?;
    }
    let keep = pool.free.len() - count;
    Ok(pool.free.split_off(keep))
}

pub(crate) fn give_back(stacks: impl Iterator<Item = Stack>) {
    lock(&POOL).free.extend(stacks);
}

impl Pool {
    fn grow(&mut self) -> io::Result<()> {
        let bytes = STACK_BYTES * STACKS_PER_SLAB;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the mapping is new, and the advice does not change its contents.
        let slab = unsafe {
            let slab = mmap_anonymous(std::ptr::null_mut(), bytes, access, flags)?;
            // Huge pages would make every stack fully resident. A Linux without them refuses the
            // advice, which is harmless.
            let _ = madvise(slab, bytes, Advice::LinuxNoHugepage);
            slab
        };
        for index in 0..STACKS_PER_SLAB {
            let bottom = slab.wrapping_byte_add(index * STACK_BYTES);
            if self.mapped < GUARDED_STACKS {
                // SAFETY: the page lies in the new slab, which nothing uses yet.
                unsafe { mprotect(bottom, rustix::param::page_size(), MprotectFlags::empty()) }?;
            }
            let limit = NonZeroUsize::new(bottom as usize).ok_or(io::ErrorKind::OutOfMemory)?;
            // Staggered tops keep the stacks from sharing cache sets.
            let base = limit.saturating_add(STACK_BYTES - index % 32 * 64);
            self.free.push(Stack { limit, base });
            self.mapped += 1;
        }
        Ok(())
    }
}
