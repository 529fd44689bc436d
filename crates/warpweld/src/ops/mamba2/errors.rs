//! Turns the bad table entries that kernels report into errors.

use std::sync::atomic::Ordering;

use warpweld_kernels::recurrent::errors::{BadEntry, ErrorRecords};
use warpweld_simt::global::DevPtr;

use crate::backend::HostWords;
use crate::device::failures::ErrorFlag;
use crate::{Device, Error, Result};

/// The host's side of [`ErrorRecords`].
pub(crate) struct TableErrors(Box<dyn HostWords>);

/// Where this device's kernels report. The first use in a context allocates it.
pub(super) fn records(device: &Device) -> Result<ErrorRecords> {
    let flag = match device.table_errors().get() {
        Some(flag) => flag,
        None => {
            let words = device.backend().host_words(2 * BadEntry::ALL.len())?;
            device.table_errors().get_or_init(|| device.watch(TableErrors(words)))
        }
    };
    Ok(ErrorRecords(DevPtr::new(flag.0.address())))
}

/// The table, and what is wrong with its entry.
fn describe(kind: BadEntry) -> (&'static str, &'static str) {
    const DISORDERED: &str =
        "is negative, beyond the batch's tokens, or less than the entry before";
    const NO_SLOT: &str = "is beyond the last slot of the states";
    const SHARED: &str = "is a slot that one sequence writes and another uses";
    match kind {
        BadEntry::Offset => ("offsets", DISORDERED),
        BadEntry::End => ("last_token_ids", DISORDERED),
        BadEntry::Length => ("last_token_ids", "is negative, or more than a sequence's rows"),
        BadEntry::Slot => ("slots", NO_SLOT),
        BadEntry::WriteSlot => ("write_slots", NO_SLOT),
        BadEntry::CheckpointSlot => ("checkpoint slots", NO_SLOT),
        BadEntry::CheckpointLength => {
            ("checkpoint lengths", "is more than its tokens in this call (-1 skips a checkpoint)")
        }
        BadEntry::SharedSlot => ("slots", SHARED),
        BadEntry::SharedWriteSlot => ("write_slots", SHARED),
        BadEntry::SharedCheckpointSlot => {
            ("checkpoint slots", "is a slot that the call also uses for another state")
        }
    }
}

impl ErrorFlag for TableErrors {
    fn check(&self) -> Result<()> {
        for (kind, record) in BadEntry::ALL.into_iter().zip(self.0.words().chunks(2)) {
            if let Some(sequence) = record[0].load(Ordering::Acquire).checked_sub(1) {
                let (table, problem) = describe(kind);
                let value = record[1].load(Ordering::Relaxed) as i32;
                return Err(Error::TableEntry {
                    table,
                    sequence: sequence as usize,
                    value,
                    problem,
                });
            }
        }
        Ok(())
    }

    fn clear(&self) {
        self.0.words().iter().step_by(2).for_each(|word| word.store(0, Ordering::Relaxed));
    }
}
