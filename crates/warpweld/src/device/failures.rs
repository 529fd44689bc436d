//! Carries the failures that kernels detect to whoever next waits for their device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::error::{Error, Result};
use crate::sync::lock;

/// Decodes what kernels have written to host memory about a failure. It never calls the driver.
pub(crate) trait ErrorFlag: Send + Sync {
    /// Returns the failure that has been written so far, if there is one.
    fn check(&self) -> Result<()>;
    /// Forgets a failure that later calls do not inherit. A poisoned group stays poisoned.
    fn clear(&self) {}
}

/// The error flags of one context.
#[derive(Default)]
pub(super) struct Failures {
    flags: Mutex<Vec<Weak<Watched<dyn ErrorFlag>>>>,
    /// The error of a flag that was dropped before anyone had checked it.
    unreported: Mutex<Option<Error>>,
}

/// An error flag that every wait on its device checks, for as long as the flag lives.
pub(crate) struct Watched<F: ErrorFlag + ?Sized> {
    failures: Arc<Failures>,
    /// Whether the flag's error has been returned to the user.
    reported: AtomicBool,
    flag: F,
}

impl Failures {
    pub fn watch<F: ErrorFlag + 'static>(self: &Arc<Self>, flag: F) -> Arc<Watched<F>> {
        let failures = Arc::clone(self);
        let watched = Arc::new(Watched { failures, reported: AtomicBool::new(false), flag });
        let mut flags = lock(&self.flags);
        flags.retain(|flag| flag.strong_count() > 0);
        flags.push(Arc::downgrade(&watched) as Weak<Watched<dyn ErrorFlag>>);
        watched
    }

    /// Returns the first failure of any flag.
    pub fn check(&self) -> Result<()> {
        // Every flag is checked, so that one error counts as the report of all. Otherwise the error
        // of another rank in this context would be reported again after its group was dropped.
        let outcomes = Vec::from_iter(self.flags().iter().map(|flag| flag.check()));
        outcomes.into_iter().collect::<Result<()>>()?;
        lock(&self.unreported).take().map_or(Ok(()), Err)
    }

    pub fn clear(&self) {
        self.flags().iter().for_each(|flag| flag.clear());
        lock(&self.unreported).take();
    }

    fn flags(&self) -> Vec<Arc<Watched<dyn ErrorFlag>>> {
        lock(&self.flags).iter().filter_map(Weak::upgrade).collect()
    }
}

impl<F: ErrorFlag + ?Sized> Watched<F> {
    /// Whether the flag holds an error. Unlike [`Self::check`], this does not count as reporting it.
    pub fn is_set(&self) -> bool {
        self.flag.check().is_err()
    }

    /// Returns the flag's error, which then counts as reported.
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
