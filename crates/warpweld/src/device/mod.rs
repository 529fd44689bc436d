//! Devices, their memory and their streams. Only this module knows a GPU from the simulator.

pub(crate) mod backend;
mod buffer;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod failures;
mod info;
pub(crate) mod share;
mod simulator;
mod stream;

pub(crate) use backend::{Function, Geometry, SharedMemory};
pub use buffer::Buffer;
pub use info::{DeviceInfo, Target, Traffic};
pub use simulator::Simulator;
pub use stream::{Event, Graph, Stream, StreamRef};

use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use bytemuck::Pod;
use miniz_oxide::inflate::decompress_to_vec;
use warpweld_simt::entry::{Entry, Kernel};

use crate::{Error, Result};
use backend::{Backend, Launch};
use failures::Failures;

macro_rules! module {
    ($name:literal) => {
        include_bytes!(concat!(env!("OUT_DIR"), "/", $name))
    };
}

/// For each of the library's kernels, its PTX for each [`Target`], as `build.rs` compressed it.
static MODULES: &[[&[u8]; 4]] = include!("../../ptx/index.rs");

/// Tells devices apart whose memory and streams cannot be mixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId(u64);

/// A GPU or a simulated one. Clones are cheap, and are the same device.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    /// The library's kernels, by their index, and whether they ask for [`SharedMemory::Quarter`]. They
    /// are unloaded before the backend goes.
    functions: Box<[[OnceLock<Function>; 2]]>,
    /// Whether the driver has been given each kernel. Held while it compiles.
    compiled: Box<[Mutex<bool>]>,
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

    fn new(backend: Arc<dyn Backend>, info: DeviceInfo, id: DeviceId) -> Self {
        let functions = MODULES.iter().map(|_| Default::default()).collect();
        let compiled = MODULES.iter().map(|_| Mutex::new(false)).collect();
        let failures = Failures::of_context(id);
        Self(Arc::new(Inner { functions, compiled, backend, info, id, failures }))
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

    /// Refuses what is known to belong to another device.
    pub(crate) fn check_owner(
        &self,
        argument: &'static str,
        owner: Option<DeviceId>,
    ) -> Result<()> {
        if owner.is_some_and(|owner| owner != self.0.id) {
            let problem = format!("belongs to another device than this {}", self.info().name);
            return Err(Error::argument(argument, problem));
        }
        Ok(())
    }

    pub(crate) fn load(&self, entry: &Entry, ptx: &str, shared: SharedMemory) -> Result<Function> {
        tracing::debug!(kernel = entry.name, target = %self.info().target, "loading");
        self.backend().load(entry, ptx, shared)
    }

    /// Loads one of the library's kernels, unless it is loaded.
    pub(crate) fn prepare(&self, entry: &Entry) -> Result<&Function> {
        self.prepare_with(entry, SharedMemory::Default)
    }

    /// The same, with a request for shared memory that holds from then on.
    pub(crate) fn prepare_with(&self, entry: &Entry, shared: SharedMemory) -> Result<&Function> {
        let slot =
            &self.0.functions[entry.index][usize::from(matches!(shared, SharedMemory::Quarter))];
        if let Some(function) = slot.get() {
            return Ok(function);
        }
        // Ranks that share the device would each compile the module, and unload all copies but one.
        let mut compiled = crate::lock(&self.0.compiled[entry.index]);
        if let Some(function) = slot.get() {
            return Ok(function);
        }
        let function = self.load(entry, &self.ptx(entry), shared)?;
        *compiled = true;
        Ok(slot.get_or_init(|| function))
    }

    /// Puts kernels that are about to be loaded into the driver's cache, side by side. Loading would
    /// compile them in turn, for a few tenths of a second each.
    ///
    /// This may wait for the process's other contexts, so no kernel there may be waiting for this rank.
    pub(crate) fn compile_ahead(&self, entries: &[&Entry]) {
        if self.info().simulated {
            return;
        }
        let compiled = |entry: &Entry| crate::lock(&self.0.compiled[entry.index]);
        let compile = |entry: &Entry| {
            let mut compiled = compiled(entry);
            if !std::mem::replace(&mut *compiled, true)
                && let Err(error) = self.backend().compile(&self.ptx(entry))
            {
                tracing::debug!(kernel = entry.name, %error, "not compiled ahead");
            }
        };
        thread::scope(|scope| {
            for entry in entries.iter().filter(|entry| !*compiled(entry)) {
                // Without a thread, the load compiles it.
                let _ = thread::Builder::new().spawn_scoped(scope, move || compile(entry));
            }
        });
    }

    fn ptx(&self, entry: &Entry) -> String {
        let ptx = decompress_to_vec(MODULES[entry.index][self.info().target as usize]);
        String::from_utf8_lossy(&ptx.expect("the build script compressed it")).into_owned()
    }

    /// Enqueues one of the library's kernels.
    ///
    /// # Safety
    /// The kernel's own contract.
    pub(crate) unsafe fn launch<P: Pod>(
        &self,
        stream: StreamRef<'_>,
        kernel: &'static Kernel<P>,
        geometry: Geometry,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.launch_with(stream, (kernel, SharedMemory::Default), geometry, params) }
    }

    /// The same, with a request as in [`Self::prepare_with`].
    ///
    /// # Safety
    /// The kernel's own contract.
    pub(crate) unsafe fn launch_with<P: Pod>(
        &self,
        stream: StreamRef<'_>,
        (kernel, shared): (&'static Kernel<P>, SharedMemory),
        geometry: Geometry,
        params: &P,
    ) -> Result<()> {
        let function = self.prepare_with(&kernel.entry, shared)?;
        // SAFETY: the caller's duty.
        unsafe { self.launch_function(stream, kernel, function, geometry, params) }
    }

    /// # Safety
    /// The kernel's own contract, and `function` is that kernel on this device.
    pub(crate) unsafe fn launch_function<P: Pod>(
        &self,
        stream: StreamRef<'_>,
        kernel: &'static Kernel<P>,
        function: &Function,
        mut geometry: Geometry,
        params: &P,
    ) -> Result<()> {
        let (entry, target) = (&kernel.entry, self.info().target);
        // Older code has no wait for its predecessor, so it must not start early.
        geometry.dependent &= target.has_sm90();
        let params = bytemuck::bytes_of(params);
        let launch = Launch { entry, function: function.raw, target, geometry, params };
        // SAFETY: the caller's duty.
        unsafe { self.backend().launch(stream.on(self)?, launch) }
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Device").field(self.info()).finish()
    }
}
