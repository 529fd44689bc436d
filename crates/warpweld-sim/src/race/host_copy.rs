//! Copies between the host and global memory, which can race with kernels.

use std::ops::Range;

use super::kernel::COPY_STREAM;
use super::thread_clock::ThreadClock;
use crate::access::{Access, Kind};
use crate::memory::global::split;

#[derive(Clone, Copy)]
pub(super) struct HostCopy {
    pub(super) number: u32,
    pub(super) kind: Kind,
    pub(super) address: u64,
    pub(super) bytes: usize,
}

impl HostCopy {
    pub(super) fn offsets(&self) -> Range<usize> {
        let (_, start) = split(self.address);
        start..start + self.bytes
    }
}

/// The host's copies in one allocation that a kernel queued earlier may still race with, oldest
/// first.
#[derive(Default)]
pub(super) struct Copies {
    pub(super) list: Vec<HostCopy>,
    /// The last copy's number, which lets most accesses skip the list.
    pub(super) newest: u32,
}

impl Copies {
    #[inline]
    pub(super) fn racing_with(
        &self,
        thread_clock: &ThreadClock,
        at: usize,
        access: &Access,
    ) -> Option<HostCopy> {
        if thread_clock.follows_end_of(COPY_STREAM, self.newest) {
            return None;
        }
        let newest_first = self.list.iter().rev().copied();
        newest_first.take_while(|copy| !thread_clock.follows_end_of(COPY_STREAM, copy.number)).find(
            |copy| {
                let Range { start, end } = copy.offsets();
                (copy.kind.writes() || access.kind.writes())
                    && start < at + access.bytes
                    && at < end
            },
        )
    }
}
