//! Plain device memory, and pinned host words.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cust::memory::DeviceBuffer;

use super::context::{Context, InContext, Owned};
use super::driver::{self, from_cust, returned};
use crate::Result;
use crate::device::backend::{HostWord, Memory};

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

pub(super) struct PinnedWord {
    pointer: Owned<*mut std::ffi::c_void>,
    address: u64,
}

// SAFETY: the memory belongs to no thread, and is only used atomically.
unsafe impl Send for PinnedWord {}
// SAFETY: as above.
unsafe impl Sync for PinnedWord {}

pub(super) fn host_word(context: &Arc<Context>) -> Result<InContext<PinnedWord>> {
    // SAFETY: the memory is freed once, and its device address is asked for while it lives.
    let pinned = InContext::make(context, || unsafe {
        let flags = driver::CU_MEMHOSTALLOC_PORTABLE | driver::CU_MEMHOSTALLOC_DEVICEMAP;
        let raw = returned(|pointer| driver::cuMemHostAlloc(pointer, size_of::<u32>(), flags))?;
        let pointer = Owned::new(raw, driver::cuMemFreeHost);
        let address = returned(|address| driver::cuMemHostGetDevicePointer_v2(address, raw, 0))?;
        Ok(PinnedWord { pointer, address })
    })?;
    pinned.word().store(0, Ordering::Relaxed);
    Ok(pinned)
}

impl HostWord for InContext<PinnedWord> {
    fn address(&self) -> u64 {
        self.address
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: an aligned word that lives as long as `self`, and is only used atomically.
        unsafe { AtomicU32::from_ptr(self.pointer.raw.cast()) }
    }
}
