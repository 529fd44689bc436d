//! Legacy CUDA IPC, which shares `cuMemAlloc` memory between the processes of one host.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::context::{InContext, Owned};
use super::driver::{self, CUcontext, CUipcMemHandle, returned};
use super::gpu::Gpu;
use super::memory::Plain;
use crate::backend::Memory;
use crate::error::Result;
use crate::sync::lock;

type Opened = InContext<Owned<u64>>;
type Key = (CUcontext, [u8; 64]);

/// The handles that each context has open. Ranks that share a context open each handle only once.
static OPENED: Mutex<BTreeMap<Key, Weak<Opened>>> = Mutex::new(BTreeMap::new());

pub(super) fn export(memory: &Plain) -> Result<[u8; 64]> {
    let _entered = memory.context.enter()?;
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the address is the base of a live allocation.
    unsafe { driver::cuIpcGetMemHandle(&mut handle, memory.address()) }.map(|()| handle.reserved)
}

pub(super) fn open(gpu: &Gpu, handle: [u8; 64]) -> Result<Arc<Opened>> {
    let (key, mut all) = ((gpu.context.raw, handle), lock(&OPENED));
    all.retain(|_, opened| opened.strong_count() > 0);
    if let Some(opened) = all.get(&key).and_then(Weak::upgrade) {
        return Ok(opened);
    }
    let (handle, flags) =
        (CUipcMemHandle { reserved: handle }, driver::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    // SAFETY: the driver checks the handle, and the mapping is closed once.
    let opened = Arc::new(InContext::make(&gpu.context, || unsafe {
        let address = returned(|address| driver::cuIpcOpenMemHandle_v2(address, handle, flags))?;
        Ok(Owned::new(address, driver::cuIpcCloseMemHandle))
    })?);
    all.insert(key, Arc::downgrade(&opened));
    Ok(opened)
}

impl Memory for Arc<Opened> {
    fn address(&self) -> u64 {
        self.raw
    }
}
