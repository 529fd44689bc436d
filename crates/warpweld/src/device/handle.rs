//! [`Device`]: how one is opened, and what it reports.

use std::ffi::c_void;
use std::sync::Arc;

use super::context::Context;
use super::failures::{ErrorFlag, Watched};
use crate::arch::{DeviceInfo, Target, Traffic};
use crate::backend::{Backend, DeviceId, HostWords, OpenedDevice, cuda, retarget};
use crate::error::Result;

/// A GPU, real or simulated. Clones are cheap, and are the same device.
///
/// All handles of one CUDA context share their loaded kernels. The kernels are unloaded when the last
/// handle is dropped, along with the last stream, buffer, group and graph made from one. That drop
/// waits for the device.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Inner>);

pub(super) struct Inner {
    /// This field is dropped first, because dropping the last reference waits for the device.
    pub context: Arc<Context>,
    backend: Arc<dyn Backend>,
    info: DeviceInfo,
    pub id: DeviceId,
}

impl Device {
    /// The number of GPUs that the CUDA driver shows. If there is none, the result is
    /// [`Error::NoGpu`](crate::Error::NoGpu), with the reason.
    pub fn cuda_count() -> Result<usize> {
        cuda::count()
    }

    /// Opens a GPU in its primary context, which the CUDA runtime, PyTorch and cudarc use too.
    ///
    /// Neither this call nor any other changes the calling thread's current context.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        cuda::open(ordinal).map(Self::new)
    }

    /// Opens a GPU in a `CUcontext` that the caller owns.
    ///
    /// # Safety
    /// The context must outlive the device and everything made from it.
    pub unsafe fn from_raw_context(context: *mut c_void) -> Result<Self> {
        // SAFETY: the caller has promised that the context outlives the device.
        unsafe { cuda::borrow(context) }.map(Self::new)
    }

    pub(super) fn new(OpenedDevice { backend, info, id }: OpenedDevice) -> Self {
        Self(Arc::new(Inner { context: Context::of(id, &backend), backend, info, id }))
    }

    /// Another handle to this device, whose launches are sized and compiled for `info`.
    pub(crate) fn with_info(&self, info: DeviceInfo) -> Self {
        Self::new(OpenedDevice { backend: Arc::clone(&self.0.backend), info, id: self.0.id })
    }

    /// Another handle to this device, which runs the PTX of another architecture. The two handles
    /// share their memory and their streams.
    pub fn with_target(&self, target: Target) -> Result<Self> {
        retarget(self.info().clone(), target).map(|info| self.with_info(info))
    }

    /// The device's name and capabilities.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// What a simulated device has exchanged with other devices so far. A GPU gives `None`.
    pub fn traffic(&self) -> Option<Traffic> {
        self.backend().traffic()
    }

    /// Reports whether a kernel on this device has failed so far. It neither blocks nor calls the driver.
    ///
    /// Every wait and every read ends with this check. A poisoned group is reported until it is
    /// dropped, and any other failure until [`clear_error`](Self::clear_error).
    pub fn check(&self) -> Result<()> {
        self.0.context.failures.check()
    }

    /// Forgets the failure that [`check`](Self::check) reports, unless it is that of a poisoned group.
    ///
    /// Wait for the failed call first, or it may report its failure again.
    pub fn clear_error(&self) {
        self.0.context.failures.clear();
    }

    /// Makes [`check`](Self::check) look at `flag` for as long as the result lives.
    pub(crate) fn watch<F: ErrorFlag + 'static>(&self, flag: F) -> Arc<Watched<F>> {
        self.0.context.failures.watch(flag)
    }

    /// The device address of the pinned words in which a family of kernels reports its errors.
    ///
    /// A context has one such record for each type `F`. The first call allocates `words` zeroed words,
    /// and gives them to `flag`, whose result decodes them for [`check`](Self::check).
    #[inline]
    pub(crate) fn error_record<F: ErrorFlag + 'static>(
        &self,
        words: usize,
        flag: fn(Box<dyn HostWords>) -> F,
    ) -> Result<u64> {
        self.0.context.error_record(words, flag)
    }

    /// Whether this device is certain to be in the same context as `other`. Equal ids do not prove
    /// that for a borrowed context, which may be gone and have left its handle to another.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || self.0.id == other.0.id && !self.backend().borrows_context()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Whether any thread is inside [`Stream::capture`](crate::Stream::capture) in this context.
    pub(crate) fn has_open_capture(&self) -> bool {
        self.0.context.has_open_capture()
    }

    /// Drops a value now, or when the context's open captures have ended. Freeing memory waits for
    /// the device, which would invalidate those captures.
    pub(crate) fn drop_outside_captures(&self, value: impl Send + 'static) {
        self.0.context.drop_outside_captures(value);
    }
}

impl std::fmt::Debug for Device {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("Device").field(self.info()).finish()
    }
}
