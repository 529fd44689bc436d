//! Device memory from `cuMemAlloc`, and pinned host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cust::memory::DeviceBuffer;

use super::context::{Context, InContext, Owned};
use super::driver::{self, from_cust, returned};
use crate::backend::memory::{HostWords, Memory};
use crate::error::Result;

/// An allocation from `cuMemAlloc`.
pub(super) type Plain = InContext<DeviceBuffer<u8>>;

pub(super) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Plain> {
    // SAFETY: the elements are bytes, for which any bits are valid.
    InContext::make(context, || unsafe {
        DeviceBuffer::uninitialized(bytes).map_err(from_cust("cuMemAlloc"))
    })
}

impl Memory for Plain {
    fn address(&self) -> u64 {
        self.as_device_ptr().as_raw()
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
