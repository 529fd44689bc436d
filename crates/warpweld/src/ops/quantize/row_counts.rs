//! Turns a row count that a kernel found out of range into an error.

use std::sync::atomic::Ordering;

use warpweld_simt::global::DevPtr;

use crate::backend::HostWords;
use crate::device::failures::ErrorFlag;
use crate::{Device, Error, Result};

/// The host's side of [`Batch::bad_count`](warpweld_kernels::batch::Batch::bad_count).
pub(crate) struct BadCount(Box<dyn HostWords>);

impl BadCount {
    /// Where this device's kernels report. The first use in a context allocates it.
    pub(super) fn record(device: &Device) -> Result<DevPtr<u64>> {
        let flag = match device.bad_row_count().get() {
            Some(flag) => flag,
            None => {
                let words = device.backend().host_words(2)?;
                device.bad_row_count().get_or_init(|| device.watch(Self(words)))
            }
        };
        Ok(DevPtr::new(flag.0.address()))
    }
}

impl ErrorFlag for BadCount {
    fn check(&self) -> Result<()> {
        let words = self.0.words();
        let Some(entry) = words[0].load(Ordering::Acquire).checked_sub(1) else { return Ok(()) };
        let count = words[1].load(Ordering::Relaxed) as i32;
        let flaw = if count < 0 { "negative" } else { "more than its rows" };
        let problem = format!(
            "holds {count} for entry {entry}, which is {flaw}; that entry's values were taken as NaN, \
             so correct the count and call `Device::clear_error`"
        );
        Err(Error::argument("row_counts", problem))
    }

    fn clear(&self) {
        self.0.words()[0].store(0, Ordering::Relaxed);
    }
}
