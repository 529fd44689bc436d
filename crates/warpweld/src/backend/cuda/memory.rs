//! Plain device memory, and pinned host words.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cust::memory::DeviceBuffer;

use super::context::{Context, InContext, Owned};
use super::driver::{self, from_cust, returned};
use crate::Result;
use crate::backend::{HostWords, Memory};

pub(super) type Plain = InContext<DeviceBuffer<u8>>;

pub(super) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<Plain> {
    // SAFETY: any bits are valid bytes.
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

// SAFETY: the memory belongs to no thread, and is only used atomically.
unsafe impl Send for PinnedWords {}
// SAFETY: as above.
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
        // SAFETY: that many aligned words, which live as long as `self`.
        unsafe { std::slice::from_raw_parts(self.pointer.raw.cast(), self.len) }
    }
}
