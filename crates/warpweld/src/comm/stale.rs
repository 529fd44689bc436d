//! The error flag for sharded residuals that were dropped with stale rows.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::failures::ErrorFlag;
use crate::error::{Error, Result};
use crate::sync::lock;

/// A tensor's address and shape.
pub(crate) type Tensor = (u64, [usize; 2]);

/// A group's residuals that were dropped with stale rows.
#[derive(Default)]
pub(crate) struct StaleResiduals {
    /// Whether `tensors` has an entry. A launch reads this, and is spared the lock.
    has_any: AtomicBool,
    tensors: Mutex<Vec<Tensor>>,
    /// Whether [`Self::waive`] was called.
    is_waived: AtomicBool,
}

impl StaleResiduals {
    /// Reports nothing from now on. The error of a poisoned group already says that no output is valid.
    pub fn waive(&self) {
        self.is_waived.store(true, Ordering::Relaxed);
    }

    /// Changes the list of stale residuals.
    pub fn edit<R>(&self, change: impl FnOnce(&mut Vec<Tensor>) -> R) -> R {
        let mut tensors = lock(&self.tensors);
        let result = change(&mut tensors);
        self.has_any.store(!tensors.is_empty(), Ordering::Relaxed);
        result
    }
}

impl ErrorFlag for StaleResiduals {
    fn check(&self) -> Result<()> {
        if !self.has_any.load(Ordering::Relaxed) || self.is_waived.load(Ordering::Relaxed) {
            return Ok(());
        }
        lock(&self.tensors)
            .first()
            .map_or(Ok(()), |&(_, shape)| Err(Error::StaleResidual { shape }))
    }

    fn clear(&self) {
        self.edit(Vec::clear);
    }
}
