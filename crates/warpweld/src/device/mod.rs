//! Devices, their memory and their streams. Only this module knows a GPU from the simulator.

mod buffer;
mod context;
mod event;
pub(crate) mod failures;
mod graph;
mod modules;
mod stream;
mod timeline;
mod usage;
mod uses;

pub(crate) use crate::backend::{Function, LaunchConfig, SharedMemory};
pub use buffer::Buffer;
pub use event::Event;
pub use graph::Graph;
pub use stream::{Stream, StreamRef};
pub(crate) use usage::Owner;
pub(crate) use uses::{LastStream, Submission, Uses};

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use warpweld_simt::entry::Kernel;

#[cfg(feature = "cuda")]
use crate::backend::cuda;
use crate::backend::{Backend, Launch};
use crate::{DeviceInfo, Error, Result, Target, Traffic};
use context::Context;
use failures::Failures;

/// Tells devices apart whose memory and streams cannot be mixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId(pub(crate) u64);

impl DeviceId {
    /// Refuses an argument that belongs to another device.
    #[inline]
    fn check(self, argument: &'static str, owner: Self) -> Result<()> {
        if owner != self {
            return Err(Error::argument(argument, "belongs to another device than the call"));
        }
        Ok(())
    }
}

/// A GPU or a simulated one. Clones are cheap, and are the same device.
///
/// All handles of one context share their loaded kernels. Dropping the last of them, and of the
/// streams, buffers, groups and graphs made from them, waits for the device and unloads those.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    /// Declared first, because dropping the last reference waits for the device.
    context: Arc<Context>,
    backend: Arc<dyn Backend>,
    info: DeviceInfo,
    id: DeviceId,
    failures: Arc<Failures>,
}

/// Stands in for the `cuda` module in builds without it.
#[cfg(not(feature = "cuda"))]
mod cuda {
    use super::{Device, Error, Result, c_void};

    fn not_built<T>() -> Result<T> {
        Err(Error::NoGpu { cause: "warpweld was built without its `cuda` feature".into() })
    }

    pub fn count() -> Result<usize> {
        not_built()
    }

    pub fn open(_ordinal: usize) -> Result<Device> {
        not_built()
    }

    pub unsafe fn borrow(_context: *mut c_void) -> Result<Device> {
        not_built()
    }
}

impl Device {
    /// How many GPUs the CUDA driver shows. None at all is [`Error::NoGpu`], with the reason.
    pub fn cuda_count() -> Result<usize> {
        cuda::count()
    }

    /// A GPU, in its primary context: the one that the CUDA runtime, PyTorch and cudarc use.
    ///
    /// The calling thread's current context is left as it was, here and in every other call.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        cuda::open(ordinal)
    }

    /// A GPU, in a `CUcontext` that the caller owns.
    ///
    /// # Safety
    /// The context must outlive the device and everything made from it.
    pub unsafe fn from_raw_context(context: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's duty.
        unsafe { cuda::borrow(context) }
    }

    pub(crate) fn new(backend: Arc<dyn Backend>, info: DeviceInfo, id: DeviceId) -> Self {
        let context = Context::of(id, &backend);
        let failures = Failures::of_context(id);
        Self(Arc::new(Inner { context, backend, info, id, failures }))
    }

    /// The same device, running the code of another architecture. Memory and streams are shared.
    pub fn with_target(&self, target: Target) -> Result<Self> {
        let info = self.info().clone().with_target(target)?;
        Ok(Self::new(Arc::clone(&self.0.backend), info, self.0.id))
    }

    /// The same device, planning for this many multiprocessors, of at most this much shared memory.
    #[cfg(feature = "internals")]
    pub(crate) fn planning_for(&self, multiprocessors: u32, shared_bytes: u32) -> Self {
        let shared_bytes = shared_bytes.min(self.info().shared_bytes);
        let info = DeviceInfo { multiprocessors, shared_bytes, ..self.info().clone() };
        Self::new(Arc::clone(&self.0.backend), info, self.0.id)
    }

    /// What the device is, and what it can do.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// What a simulated device has exchanged with others so far. A real one does not count.
    pub fn traffic(&self) -> Option<Traffic> {
        self.backend().traffic()
    }

    /// Whether this is certain to be in the same context as `other`. A borrowed one may be gone, and
    /// another have its handle.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.0.id == other.0.id && !self.backend().borrows_context()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Enqueues one of the library's kernels.
    ///
    /// # Safety
    /// The kernel's own contract.
    pub(crate) unsafe fn launch<P: Pod>(
        &self,
        stream: Submission<'_>,
        kernel: &'static Kernel<P>,
        config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.launch_with(stream, (kernel, SharedMemory::Default), config, params) }
    }

    /// The same, with a request as in [`Self::prepare_with`].
    ///
    /// # Safety
    /// The kernel's own contract.
    pub(crate) unsafe fn launch_with<P: Pod>(
        &self,
        stream: Submission<'_>,
        (kernel, shared): (&'static Kernel<P>, SharedMemory),
        config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        let function = self.prepare_with(&kernel.entry, shared)?;
        // SAFETY: the caller's duty.
        unsafe { self.launch_function(stream, kernel, function, config, params) }
    }

    /// # Safety
    /// The kernel's own contract, and `function` is that kernel on this device.
    pub(crate) unsafe fn launch_function<P: Pod>(
        &self,
        stream: Submission<'_>,
        kernel: &'static Kernel<P>,
        function: &Function,
        mut config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        let (entry, target) = (&kernel.entry, self.info().target);
        // Older code has no wait for its predecessor, so it must not start early.
        config.dependent &= target.has_sm90();
        let params = bytemuck::bytes_of(params);
        let launch = Launch { entry, function: function.raw, target, config, params };
        let raw = stream.stream.raw;
        // SAFETY: the caller's duty.
        let enqueue = || unsafe { self.backend().launch(raw, launch) };
        stream.stream.enqueue(self, stream.owners(), enqueue)
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Device").field(self.info()).finish()
    }
}
