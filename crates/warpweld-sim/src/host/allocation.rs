//! Allocating, sharing and freeing memory.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use super::gpu::Gpu;
use crate::memory::global::{Location, Region, ShareHandle};

/// Zero-filled memory that every GPU of a machine can reach.
///
/// As on a GPU, dropping it first waits for the work queued on its GPU.
pub struct Allocation {
    gpu: Gpu,
    region: Arc<Region>,
    address: u64,
}

impl Gpu {
    /// Memory on this GPU.
    pub fn allocate(&self, bytes: usize) -> io::Result<Allocation> {
        self.register(Region::private(bytes, Location::Gpu(self.index))?)
    }

    /// Memory on this GPU that other processes can import, and in which round trips are traced.
    pub fn allocate_shareable(&self, bytes: usize) -> io::Result<Allocation> {
        self.register(Region::shareable(bytes, Location::Gpu(self.index))?)
    }

    /// Host memory that kernels can reach.
    pub fn allocate_host(&self, bytes: usize) -> io::Result<Allocation> {
        self.register(Region::private(bytes, Location::Host)?)
    }

    /// Maps another machine's shareable memory, which must still be allocated.
    pub fn import(&self, handle: ShareHandle) -> io::Result<Allocation> {
        self.register(Region::import(handle)?)
    }

    /// A new address that stands for all the allocations that start at `copies`, which are of one
    /// size. Only `multimem` instructions may use it, and only while every copy is allocated.
    pub fn map_multicast(&self, copies: &[u64]) -> io::Result<Allocation> {
        let view = self.machine.state().memory.multicast(copies, Location::Gpu(self.index))?;
        self.machine.state().has_multicast = true;
        self.register(view)
    }

    fn register(&self, region: Region) -> io::Result<Allocation> {
        let region = Arc::new(region);
        let address =
            Arc::make_mut(&mut self.machine.state().memory).insert(Arc::clone(&region))?;
        Ok(Allocation { gpu: self.clone(), region, address })
    }

    fn free(&self, address: u64) {
        // After a fault nothing runs, so the memory is just as free to go.
        let _ = self.wait_idle();
        Arc::make_mut(&mut self.machine.state().memory).remove(address);
    }
}

impl Allocation {
    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The host's view of the same bytes. Kernels reach them with atomic accesses.
    /// A multicast view has none.
    pub fn host_pointer(&self) -> NonNull<u8> {
        self.region.start()
    }

    /// The name under which [`Gpu::import`] finds it, if it was allocated as shareable.
    /// From then on it is not checked for races.
    pub fn share(&self) -> Option<ShareHandle> {
        self.region.export()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.gpu.free(self.address);
    }
}
