//! Carries the failures that kernels find to whoever next waits for their device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::{Device, DeviceId};
use crate::{Error, Result, lock};

/// Decodes what kernels have written to host memory about a failure. It never calls the driver.
pub(crate) trait ErrorFlag: Send + Sync {
    fn check(&self) -> Result<()>;
    /// Forgets a failure that later calls do not inherit. A poisoned group stays poisoned.
    fn clear(&self) {}
}

/// The error flags of one context, which all its [`Device`] handles share.
#[derive(Default)]
pub(super) struct Failures {
    flags: Mutex<Vec<Weak<Watched<dyn ErrorFlag>>>>,
    /// The error of a flag that was dropped before anyone had checked it.
    unreported: Mutex<Option<Error>>,
}

/// An error flag that every wait on its device checks, for as long as the flag lives.
pub(crate) struct Watched<F: ErrorFlag + ?Sized> {
    failures: Arc<Failures>,
    reported: AtomicBool,
    flag: F,
}

impl Failures {
    pub fn of_context(id: DeviceId) -> Arc<Self> {
        static CONTEXTS: Mutex<Vec<(DeviceId, Weak<Failures>)>> = Mutex::new(Vec::new());
        let mut contexts = lock(&CONTEXTS);
        contexts.retain(|(_, failures)| failures.strong_count() > 0);
        let known = contexts.iter().find(|(context, _)| *context == id);
        known.and_then(|(_, failures)| failures.upgrade()).unwrap_or_else(|| {
            let failures = Arc::default();
            contexts.push((id, Arc::downgrade(&failures)));
            failures
        })
    }

    fn flags(&self) -> Vec<Arc<Watched<dyn ErrorFlag>>> {
        lock(&self.flags).iter().filter_map(Weak::upgrade).collect()
    }
}

impl<F: ErrorFlag + ?Sized> Watched<F> {
    /// Looks at the flag on the library's own behalf, which does not count as reporting its error.
    pub fn is_set(&self) -> bool {
        self.flag.check().is_err()
    }

    pub fn check(&self) -> Result<()> {
        self.flag.check().inspect_err(|_| self.reported.store(true, Ordering::Relaxed))
    }
}

impl<F: ErrorFlag + ?Sized> std::ops::Deref for Watched<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.flag
    }
}

impl<F: ErrorFlag + ?Sized> Drop for Watched<F> {
    fn drop(&mut self) {
        if let (false, Err(error)) = (*self.reported.get_mut(), self.flag.check()) {
            lock(&self.failures.unreported).get_or_insert(error);
        }
    }
}

impl Device {
    /// Reports whether a kernel on this device has failed so far. It neither blocks nor calls the driver.
    ///
    /// Every wait and every read ends with this check. A poisoned group is reported until it is
    /// dropped, and any other failure until [`clear_error`](Self::clear_error).
    pub fn check(&self) -> Result<()> {
        let failures = &self.0.failures;
        // One error reports all. Otherwise that of another rank in this context would outlive its group.
        let outcomes = Vec::from_iter(failures.flags().iter().map(|flag| flag.check()));
        outcomes.into_iter().collect::<Result<()>>()?;
        lock(&failures.unreported).take().map_or(Ok(()), Err)
    }

    /// Forgets the failure that [`check`](Self::check) reports, unless it is that of a poisoned group.
    ///
    /// Wait for the failed call first, or it may report its failure again.
    pub fn clear_error(&self) {
        self.0.failures.flags().iter().for_each(|flag| flag.clear());
        lock(&self.0.failures.unreported).take();
    }

    pub(crate) fn watch<F: ErrorFlag + 'static>(&self, flag: F) -> Arc<Watched<F>> {
        let failures = Arc::clone(&self.0.failures);
        let watched = Arc::new(Watched { failures, reported: AtomicBool::new(false), flag });
        let mut flags = lock(&self.0.failures.flags);
        flags.retain(|flag| flag.strong_count() > 0);
        flags.push(Arc::downgrade(&watched) as Weak<Watched<dyn ErrorFlag>>);
        watched
    }
}
