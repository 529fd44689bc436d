//! Exchanges in which all ranks reach the same verdict.

use bytemuck::Pod;

use super::bootstrap::Bootstrap;
use crate::backend::share::{Attempt, Refusal, SetupError};
use crate::{Error, Result};

/// Every exchange has this size, so that even different versions can tell that they differ.
pub(crate) const RECORD_BYTES: usize = 1024;
const FAILED: u8 = 0;
const SUCCEEDED: u8 = 1;
const REFUSED: u8 = 2;
const NO_PEER: u8 = u8::MAX;

/// Keeps the first of this rank's values, and gathers every rank's second. If any rank had a
/// setback, all get the same one: the first failure, or else the first refusal.
pub(crate) fn gather<K, T: Pod>(
    bootstrap: &dyn Bootstrap,
    mine: Attempt<(K, T)>,
) -> Attempt<(K, Vec<T>)> {
    const { assert!(size_of::<T>() < RECORD_BYTES) };
    let record = match &mine {
        Ok((_, value)) => [&[SUCCEEDED], bytemuck::bytes_of(value)].concat(),
        Err(SetupError::Failed(error)) => [&[FAILED], error.to_string().as_bytes()].concat(),
        Err(SetupError::Refused(Refusal { peer, cause, .. })) => {
            [&[REFUSED, peer.map_or(NO_PEER, |peer| peer as u8)], cause.as_bytes()].concat()
        }
    };
    let records = exchange(bootstrap, record)?;
    let (mut values, mut refusal) = (Vec::new(), None);
    for (rank, record) in records.chunks(RECORD_BYTES).enumerate() {
        match record[0] {
            SUCCEEDED => values.push(bytemuck::pod_read_unaligned(&record[1..=size_of::<T>()])),
            REFUSED => {
                let peer = (record[1] != NO_PEER).then_some(record[1].into());
                refusal.get_or_insert(Refusal { rank, peer, cause: text(&record[2..]) });
            }
            _ => return Err(Error::SetUp { rank, cause: text(&record[1..]) }.into()),
        }
    }
    match refusal {
        Some(refusal) => Err(SetupError::Refused(refusal)),
        None => Ok((mine?.0, values)),
    }
}

/// Gives this rank's value back if every rank has one.
pub(crate) fn all<K>(bootstrap: &dyn Bootstrap, mine: Attempt<K>) -> Attempt<K> {
    gather(bootstrap, mine.map(|kept| (kept, ()))).map(|(kept, _)| kept)
}

/// Whether the ranks can no longer talk, so that nothing else can be tried.
pub(crate) fn is_cut_off(setback: &SetupError) -> bool {
    matches!(setback, SetupError::Failed(Error::Bootstrap { .. }))
}

fn exchange(bootstrap: &dyn Bootstrap, mut record: Vec<u8>) -> Result<Vec<u8>> {
    record.resize(RECORD_BYTES, 0);
    let failed = |cause| Error::Bootstrap { cause };
    let records = bootstrap.all_gather(&record).map_err(|error| failed(error.to_string()))?;
    let (found, expected) = (records.len(), bootstrap.size().saturating_mul(RECORD_BYTES));
    if found != expected {
        return Err(failed(format!("`all_gather` returned {found} bytes, not {expected}")));
    }
    if records.chunks(RECORD_BYTES).nth(bootstrap.rank()) != Some(&record) {
        let rank = bootstrap.rank();
        return Err(failed(format!(
            "`all_gather` did not put rank {rank}'s bytes in place {rank}"
        )));
    }
    Ok(records)
}

/// Text that was padded with zeros.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

/// Checks that every rank describes `setting` as rank 0 does.
pub(crate) fn same<T>(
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

/// Gives this rank's value back if every rank has one. Otherwise all get the same error.
pub(crate) fn on_all_ranks<K>(bootstrap: &dyn Bootstrap, mine: Result<K>) -> Result<K> {
    Ok(all(bootstrap, mine.map_err(Into::into))?)
}
