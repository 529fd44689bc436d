//! Device memory, mappings of other processes' memory, and pinned host words.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cust::memory::DeviceBuffer;

use super::context::{Context, InContext, Owned};
use super::driver::{self, IpcHandle, from_cust, returned};
use crate::Result;
use crate::device::backend::{HostWord, Memory, Placement, SHAREABLE_GRANULE, ShareHandle};

pub(super) enum DeviceMemory {
    Own(DeviceBuffer<u8>),
    Imported(Owned<u64>),
}

pub(super) fn allocate(
    context: &Arc<Context>,
    bytes: usize,
    placement: Placement,
) -> Result<InContext<DeviceMemory>> {
    let bytes = match placement {
        Placement::Private => bytes,
        Placement::Shareable => bytes.next_multiple_of(SHAREABLE_GRANULE),
    };
    InContext::make(context, || {
        // SAFETY: any bits are valid bytes.
        let buffer = unsafe { DeviceBuffer::uninitialized(bytes) };
        buffer.map(DeviceMemory::Own).map_err(from_cust("cuMemAlloc"))
    })
}

pub(super) fn import(
    context: &Arc<Context>,
    handle: &ShareHandle,
) -> Result<InContext<DeviceMemory>> {
    // SAFETY: the driver checks the handle, and the mapping is closed once.
    InContext::make(context, || unsafe {
        let address = returned(|address| {
            driver::cuIpcOpenMemHandle_v2(address, IpcHandle(*handle), driver::IPC_LAZY_PEER_ACCESS)
        })?;
        Ok(DeviceMemory::Imported(Owned::new(address, driver::cuIpcCloseMemHandle)))
    })
}

impl Memory for InContext<DeviceMemory> {
    fn address(&self) -> u64 {
        match &**self {
            DeviceMemory::Own(buffer) => buffer.as_device_ptr().as_raw(),
            DeviceMemory::Imported(mapping) => mapping.raw,
        }
    }

    fn export(&self) -> Result<ShareHandle> {
        let _entered = self.context.enter()?;
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: this is the base of a live allocation.
        unsafe { driver::cuIpcGetMemHandle(&mut handle, self.address()) }.map(|()| handle.0)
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
        let flags = driver::HOST_ALLOC_PORTABLE_MAPPED;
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
