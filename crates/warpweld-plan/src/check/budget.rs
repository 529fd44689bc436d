//! Bounds the checker's time and memory by counting, so that a verdict is the same on any machine.

use crate::error::{Error, ErrorKind, Result};
use crate::limits::{MAX_CHECK_BYTES, MAX_CHECK_WORK};

/// The work that the checker has done on a plan, and the memory that it now holds.
#[derive(Default)]
pub(super) struct Budget {
    work: u64,
    bytes: u64,
}

impl Budget {
    pub fn spend(&mut self, work: u64) -> Result<()> {
        self.work = self.work.saturating_add(work);
        if self.work > MAX_CHECK_WORK { Err(too_large("work")) } else { Ok(()) }
    }

    /// Accounts for `count` items of about `bytes` each, and for the work of creating them.
    pub fn hold(&mut self, count: u64, bytes: u64) -> Result<()> {
        let bytes = count.saturating_mul(bytes);
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_CHECK_BYTES { Err(too_large("memory")) } else { self.spend(bytes / 4) }
    }

    pub fn spent(&self) -> u64 {
        self.work
    }

    pub fn held(&self) -> u64 {
        self.bytes
    }

    pub fn release(&mut self) {
        self.bytes = 0;
    }
}

pub(super) fn too_large(what: &str) -> Error {
    let advice = "use fewer chunks, blocks, ops, group sizes or pipeline units";
    Error::new(ErrorKind::TooLarge, format_args!("checking is over its limit on {what}; {advice}"))
}
