//! Exchanges in which all ranks reach the same verdict.

use bytemuck::Pod;

use super::Bootstrap;
use crate::{Error, Result};

/// Every exchange has this size, so that even different versions can tell that they differ.
const RECORD_BYTES: usize = 1024;
const SUCCEEDED: u8 = 1;

/// Gives every rank's value, or on every rank the error of the first one that failed.
pub(super) fn all_or_first_error<T: Pod>(
    bootstrap: &dyn Bootstrap,
    mine: Result<T, &Error>,
) -> Result<Vec<T>> {
    const { assert!(size_of::<T>() < RECORD_BYTES) };
    let mut record = match mine {
        Ok(value) => [&[SUCCEEDED], bytemuck::bytes_of(&value)].concat(),
        Err(error) => [&[0], error.to_string().as_bytes()].concat(),
    };
    record.resize(RECORD_BYTES, 0);
    let failed = |cause| Error::Bootstrap { cause };
    let records = bootstrap.all_gather(&record).map_err(|error| failed(error.to_string()))?;
    let (found, expected) = (records.len(), bootstrap.size() * RECORD_BYTES);
    if found != expected {
        return Err(failed(format!("`all_gather` returned {found} bytes, not {expected}")));
    }
    if records.chunks(RECORD_BYTES).nth(bootstrap.rank()) != Some(&record) {
        let rank = bootstrap.rank();
        return Err(failed(format!(
            "`all_gather` did not put rank {rank}'s bytes in place {rank}"
        )));
    }
    let read = |(rank, record): (usize, &[u8])| match record[0] {
        SUCCEEDED => Ok(bytemuck::pod_read_unaligned(&record[1..=size_of::<T>()])),
        _ => {
            let cause = String::from_utf8_lossy(&record[1..]).trim_end_matches('\0').into();
            Err(Error::SetUp { rank, cause })
        }
    };
    records.chunks(RECORD_BYTES).enumerate().map(read).collect()
}

/// Checks that every rank describes `setting` as rank 0 does.
pub(super) fn same<T>(
    ranks: &[T],
    setting: &'static str,
    describe: impl Fn(&T) -> String,
) -> Result<()> {
    let values: Vec<String> = ranks.iter().map(describe).collect();
    match values.iter().position(|value| *value != values[0]) {
        Some(rank) => Err(Error::Mismatch {
            setting,
            first: values[0].clone(),
            rank,
            other: values[rank].clone(),
        }),
        None => Ok(()),
    }
}
