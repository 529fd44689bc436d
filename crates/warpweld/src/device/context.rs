//! What all [`Device`] handles of one CUDA context, or of one simulated GPU, have in common.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::failures::Watched;
use super::modules::Modules;
use super::{Device, DeviceId};
use crate::backend::Backend;
use crate::lock;
use crate::ops::mamba2::TableErrors;
use crate::ops::quantize::BadCount;

/// Every stream, buffer, group and graph holds this through its device.
pub(super) struct Context {
    pub resident: Resident,
    captures: Mutex<Captures>,
    backend: Arc<dyn Backend>,
}

/// What kernels use without a borrow. It goes only after the device has finished its work.
#[derive(Default)]
pub(super) struct Resident {
    pub modules: Modules,
    bad_row_count: OnceLock<Arc<Watched<BadCount>>>,
    table_errors: OnceLock<Arc<Watched<TableErrors>>>,
}

#[derive(Default)]
struct Captures {
    open: usize,
    /// What was dropped while any was open.
    dropped: Vec<Box<dyn Send>>,
}

/// Counts a capture as open until it is dropped.
pub(super) struct OpenCapture<'a>(&'a Context);

impl Context {
    pub fn of(id: DeviceId, backend: &Arc<dyn Backend>) -> Arc<Self> {
        static CONTEXTS: Mutex<Vec<(DeviceId, Weak<Context>)>> = Mutex::new(Vec::new());
        let mut contexts = lock(&CONTEXTS);
        contexts.retain(|(_, context)| context.strong_count() > 0);
        let known = contexts.iter().find(|(known, _)| *known == id);
        known.and_then(|(_, context)| context.upgrade()).unwrap_or_else(|| {
            let (resident, captures) = Default::default();
            let context = Arc::new(Self { resident, captures, backend: Arc::clone(backend) });
            contexts.push((id, Arc::downgrade(&context)));
            context
        })
    }

    pub fn open_capture(&self) -> OpenCapture<'_> {
        lock(&self.captures).open += 1;
        OpenCapture(self)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Without a module, no kernel of the library's can be running.
        if !self.resident.modules.is_empty()
            && let Err(error) = self.backend.synchronize_device()
        {
            tracing::warn!(%error, "kernels may still be running, so their modules are kept");
            std::mem::forget(std::mem::take(&mut self.resident));
        }
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        let mut captures = lock(&self.0.captures);
        captures.open -= 1;
        let dropped = (captures.open == 0).then(|| std::mem::take(&mut captures.dropped));
        // Freeing waits for the device, and may come back here.
        drop(captures);
        drop(dropped);
    }
}

impl Device {
    /// The context's error flag for the quantizers, which the first to need it allocates.
    pub(crate) fn bad_row_count(&self) -> &OnceLock<Arc<Watched<BadCount>>> {
        &self.0.context.resident.bad_row_count
    }

    /// The context's error flag for the Mamba-2 kernels, which the first of them allocates.
    pub(crate) fn table_errors(&self) -> &OnceLock<Arc<Watched<TableErrors>>> {
        &self.0.context.resident.table_errors
    }

    /// Whether any thread is inside [`Stream::capture`](super::Stream::capture) in this context.
    pub(crate) fn has_open_capture(&self) -> bool {
        lock(&self.0.context.captures).open > 0
    }

    /// Drops a value now, or when the context's open captures have ended. Freeing memory waits for
    /// the device, which would invalidate them.
    pub(crate) fn drop_outside_captures(&self, value: impl Send + 'static) {
        let mut captures = lock(&self.0.context.captures);
        if captures.open > 0 {
            return captures.dropped.push(Box::new(value));
        }
        drop(captures);
        drop(value);
    }
}
