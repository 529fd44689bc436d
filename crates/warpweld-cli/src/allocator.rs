//! Makes running out of memory a failure like any other, with a message and the exit status 1.
//!
//! Rust aborts when an allocation fails, and the hook that would change this is not stable.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

struct ExitWhenExhausted;

#[global_allocator]
static ALLOCATOR: ExitWhenExhausted = ExitWhenExhausted;

fn or_exit(memory: *mut u8, bytes: usize) -> *mut u8 {
    if memory.is_null() {
        // Neither call allocates, and `exit` runs no handlers that might.
        let _ = writeln!(std::io::stderr(), "error: out of memory, with {bytes} more bytes needed");
        signal_hook::low_level::exit(1);
    }
    memory
}

// SAFETY: each method returns what the same method of `System` returned, or does not return.
unsafe impl GlobalAlloc for ExitWhenExhausted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires a layout of non-zero size, which is all that `System` needs.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires a layout of non-zero size, which is all that `System` needs.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: `GlobalAlloc` requires a valid new size, and that `memory` came from this allocator
        // with this layout. So it came from `System`.
        or_exit(unsafe { System.realloc(memory, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `GlobalAlloc` requires that `memory` came from this allocator with this layout. So it
        // came from `System`.
        unsafe { System.dealloc(memory, layout) }
    }
}
