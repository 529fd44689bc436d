//! Memory as an engine's allocator might make it, for tests.

use std::any::Any;

use super::context::{InContext, Owned};
use super::driver::{self, returned};
use super::gpu::Gpu;
use super::vmm::{self, Mapped};
use crate::backend::share::AllocProps;
use crate::backend::share::Sharing;
use crate::backend::{DEFAULT_STREAM, Memory};
use crate::device::{Buffer, Device};
use crate::error::Result;

pub(crate) use driver::header::assertions as header_assertions;

/// Waits for the device before the memory goes, as `cuMemFree` does.
struct Awaited<M> {
    memory: M,
    device: Device,
}

impl<M: Memory> Memory for Awaited<M> {
    fn address(&self) -> u64 {
        self.memory.address()
    }
}

impl<M> Drop for Awaited<M> {
    fn drop(&mut self) {
        let _ = self.device.backend().synchronize_device();
    }
}

struct Pooled(InContext<Owned<u64>>);

impl Memory for Pooled {
    fn address(&self) -> u64 {
        self.0.raw
    }
}

fn gpu(device: &Device) -> Option<&Gpu> {
    (device.backend() as &dyn Any).downcast_ref()
}

fn zeros<M: Memory>(
    device: &Device,
    len: usize,
    allocate: impl FnOnce(&Gpu, usize) -> Result<M>,
) -> Result<Buffer<u8>> {
    let Some(gpu) = gpu(device) else { return device.zeros(len) };
    let words = len.div_ceil(4).max(1);
    let memory = Awaited { memory: allocate(gpu, 4 * words)?, device: device.clone() };
    // SAFETY: it has that many words, and a pool's allocation is earlier in the same stream.
    unsafe { device.backend().fill(DEFAULT_STREAM, memory.address(), 0, words) }?;
    Ok(Buffer::from_memory(device, Box::new(memory), len))
}

pub(crate) fn vmm_zeros(device: &Device, len: usize) -> Result<Buffer<u8>> {
    zeros(device, len, |gpu, bytes| {
        let sharing = Sharing::InProcess;
        let granule = vmm::granule(gpu, sharing)?;
        let bytes = bytes.next_multiple_of(granule);
        Mapped::create(gpu, &AllocProps { sharing, bytes, granule, multicast: None })
    })
}

pub(crate) fn pool_zeros(device: &Device, len: usize) -> Result<Buffer<u8>> {
    zeros(device, len, |gpu, bytes| {
        // SAFETY: the memory is freed once.
        let pooled = InContext::make(&gpu.context, || unsafe {
            let address = returned(|out| driver::cuMemAllocAsync(out, bytes, DEFAULT_STREAM))?;
            Ok(Owned::new(address, |address| {
                driver::cuMemFreeAsync(address, DEFAULT_STREAM)?;
                driver::cuStreamSynchronize(DEFAULT_STREAM)
            }))
        });
        pooled.map(Pooled)
    })
}

pub(crate) fn free_bytes(device: &Device) -> Result<Option<usize>> {
    // SAFETY: only writes the results.
    let ask = || returned(|free| unsafe { driver::cuMemGetInfo_v2(free, &mut 0) });
    gpu(device).map(|gpu| gpu.call(ask)).transpose()
}
