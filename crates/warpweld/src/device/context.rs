//! The state that all [`Device`](crate::Device) handles of one CUDA context, or of one simulated GPU,
//! share.

use std::any::TypeId;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::failures::{ErrorFlag, Failures, Watched};
use super::modules::Modules;
use crate::backend::{Backend, DeviceId, HostWords};
use crate::error::Result;
use crate::sync::lock;

/// The library's state in one context. Every stream, buffer, group and graph keeps it alive through
/// its device.
pub(super) struct Context {
    pub resident: Resident,
    pub failures: Arc<Failures>,
    captures: Mutex<Captures>,
    backend: Arc<dyn Backend>,
}

/// What kernels use without a borrow. It is dropped only after the device has finished its work.
#[derive(Default)]
pub(super) struct Resident {
    pub modules: Modules,
    /// The head of a list that only grows, so that a launch can search it without a lock.
    error_records: OnceLock<Box<ErrorRecord>>,
}

/// The pinned words in which one family of kernels reports its errors.
struct ErrorRecord {
    /// The type of the flag that decodes the words.
    family: TypeId,
    /// The device address of the words.
    address: u64,
    _flag: Arc<Watched<dyn ErrorFlag>>,
    next: OnceLock<Box<ErrorRecord>>,
}

#[derive(Default)]
struct Captures {
    /// The number of graph captures that are under way.
    open: usize,
    /// The values whose drop is put off until no capture is under way.
    dropped: Vec<Box<dyn Send>>,
}

/// A guard that counts a capture as open until it is dropped.
pub(super) struct OpenCapture<'a>(&'a Context);

/// At most one live value for each context.
struct PerContext<T>(Mutex<Vec<(DeviceId, Weak<T>)>>);

impl<T> PerContext<T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn get_or_insert(&self, id: DeviceId, make: impl FnOnce() -> T) -> Arc<T> {
        let mut values = lock(&self.0);
        values.retain(|(_, value)| value.strong_count() > 0);
        let known = values.iter().find(|(known, _)| *known == id);
        known.and_then(|(_, value)| value.upgrade()).unwrap_or_else(|| {
            let value = Arc::new(make());
            values.push((id, Arc::downgrade(&value)));
            value
        })
    }
}

impl Context {
    /// Finds the state of the context `id`, or creates it.
    pub fn of(id: DeviceId, backend: &Arc<dyn Backend>) -> Arc<Self> {
        static CONTEXTS: PerContext<Context> = PerContext::new();
        // An error flag may outlive the context's last handle, and a new handle must still report it.
        static FAILURES: PerContext<Failures> = PerContext::new();
        CONTEXTS.get_or_insert(id, || Self {
            resident: Resident::default(),
            failures: FAILURES.get_or_insert(id, Failures::default),
            captures: Mutex::default(),
            backend: Arc::clone(backend),
        })
    }

    /// Implements [`Device::error_record`](crate::Device::error_record).
    #[inline]
    pub fn error_record<F: ErrorFlag + 'static>(
        &self,
        words: usize,
        flag: fn(Box<dyn HostWords>) -> F,
    ) -> Result<u64> {
        let (family, mut link) = (TypeId::of::<F>(), &self.resident.error_records);
        loop {
            let record = match link.get() {
                Some(record) => record,
                // Another thread may fill the link first, with this family's record or another's.
                None => {
                    let words = self.backend.host_words(words)?;
                    link.get_or_init(|| {
                        let address = words.address();
                        let _flag = self.failures.watch(flag(words));
                        Box::new(ErrorRecord { family, address, _flag, next: OnceLock::new() })
                    })
                }
            };
            if record.family == family {
                return Ok(record.address);
            }
            link = &record.next;
        }
    }

    pub fn open_capture(&self) -> OpenCapture<'_> {
        lock(&self.captures).open += 1;
        OpenCapture(self)
    }

    pub fn has_open_capture(&self) -> bool {
        lock(&self.captures).open > 0
    }

    pub fn drop_outside_captures(&self, value: impl Send + 'static) {
        let mut captures = lock(&self.captures);
        if captures.open > 0 {
            return captures.dropped.push(Box::new(value));
        }
        drop(captures);
        drop(value);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // If no module is loaded, none of the library's kernels can be running.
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
        // The lock goes first, because dropping these values waits for the device and may take it.
        drop(captures);
        drop(dropped);
    }
}
