//! Checks the rows of a batch, and turns a row count that a kernel found out of range into an error.

use std::sync::atomic::Ordering;

use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_simt::global::DevPtr;

use super::shape::{MAX_COLUMNS, MAX_COUNT, batched, too_large};
use crate::backend::HostWords;
use crate::device::Device;
use crate::device::failures::ErrorFlag;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::tensor::TensorRef;

/// Checks that a kernel can number all of the call's rows, and tells it which of them are valid.
pub(crate) fn check_batch(
    device: &Device,
    operands: &Operands,
    row_counts: Option<&TensorRef>,
) -> Result<Batch> {
    let [entries, rows, columns] = batched(operands.shape());
    if columns > MAX_COLUMNS {
        return Err(Error::long_rows(columns, MAX_COLUMNS));
    }
    if operands.rows() > MAX_COUNT {
        return Err(too_large("input", operands.rows(), "rows"));
    }
    let counts = operands.words("row_counts", row_counts, DType::I32, entries)?;
    let bad_count = if counts.is_null() { DevPtr::NULL } else { bad_count_record(device)? };
    Ok(Batch { counts, bad_count, rows: Divisor::new(rows.clamp(1, MAX_COUNT) as u32), padding: 0 })
}

/// The address at which this device's kernels report a bad count. The first use in a context allocates it.
pub(crate) fn bad_count_record(device: &Device) -> Result<DevPtr<u64>> {
    device.error_record(2, BadCount).map(DevPtr::new)
}

/// The two words of host memory behind [`Batch::bad_count`]. The first is 0, or one more than the index of
/// the entry whose count was bad. The second is that count.
struct BadCount(Box<dyn HostWords>);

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
