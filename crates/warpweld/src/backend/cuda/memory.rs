//! Device memory from `cuMemAlloc`, and pinned host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::context::{Context, InContext, Owned};
use super::driver::{self, CUdeviceptr, returned};
use crate::backend::memory::{HostWords, Memory};
use crate::error::Result;

/// An allocation from `cuMemAlloc`.
pub(super) type Plain = InContext<Owned<CUdeviceptr>>;

pub(super) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Plain> {
    // SAFETY: the call only writes its result, and the memory is freed once.
    InContext::make(context, || unsafe {
        let address = returned(|address| driver::cuMemAlloc_v2(address, bytes))?;
        Ok(Owned::new(address, driver::cuMemFree_v2))
    })
}

impl Memory for Plain {
    fn address(&self) -> u64 {
        self.raw
    }
}

pub(super) struct PinnedWords {
    pointer: Owned<*mut std::ffi::c_void>,
    address: u64,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and any thread may free it.
unsafe impl Send for PinnedWords {}
// SAFETY: the host accesses the memory only as atomics.
unsafe impl Sync for PinnedWords {}

pub(super) fn host_words(context: &Arc<Context>, len: usize) -> Result<InContext<PinnedWords>> {
    // SAFETY: the memory is freed once, and its device address is asked for while it lives.
    let pinned = InContext::make(context, || unsafe {
        let flags = driver::CU_MEMHOSTALLOC_PORTABLE | driver::CU_MEMHOSTALLOC_DEVICEMAP;
        let raw = returned(|pointer| driver::cuMemHostAlloc(pointer, 4 * len, flags))?;
        let pointer = Owned::new(raw, driver::cuMemFreeHost);
        let address = returned(|address| driver::cuMemHostGetDevicePointer_v2(address, raw, 0))?;
        Ok(PinnedWords { pointer, address, len })
    })?;
    pinned.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
    Ok(pinned)
}

impl HostWords for InContext<PinnedWords> {
    fn address(&self) -> u64 {
        self.address
    }

    fn words(&self) -> &[AtomicU32] {
        // SAFETY: the allocation holds `len` aligned words, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.pointer.raw.cast(), self.len) }
    }
}
