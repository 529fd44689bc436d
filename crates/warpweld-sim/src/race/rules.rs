//! The rules that decide whether two accesses to the same byte, one of them a write, are a race.
//!
//! 1. There is no race if the later access is ordered after the earlier. If only one of the two
//!    uses a multicast address, an alias fence must lie on the path between them.
//! 2. Two strong accesses whose scopes include each other's thread may be concurrent, even through
//!    an alias, unless both are stores of different values. PTX allows such stores too, but a
//!    protocol that makes them loses a value. They must be ordered, but need no alias fence.
//! 3. Whatever is ordered after a strong read is ordered after the write that the read saw.

use super::boundaries::Kernels;
use super::record::Record;
use super::thread_clock::ThreadClock;
use crate::access::{Order, Scope};

/// The synchronization that a race lacks.
#[derive(Clone, Copy)]
pub(super) enum Missing {
    AliasFence,
    SystemScope,
    OrderOfStores,
    Synchronization,
}

/// Applies the rules to earlier accesses, from the point of view of one thread.
pub(super) struct RaceRules<'a> {
    pub(super) kernels: &'a Kernels,
    pub(super) thread_clock: &'a ThreadClock,
}

impl RaceRules<'_> {
    /// Finds one of a granule's records with which the thread's `new` access races.
    #[inline]
    pub(super) fn find_race<'r>(
        &self,
        records: impl Iterator<Item = &'r Record> + Clone,
        new: &Record,
    ) -> Option<(&'r Record, Missing)> {
        for old in records.clone() {
            let conflicts = (old.kind.writes() || new.kind.writes()) && old.overlaps(new);
            if conflicts
                && !self.follows(old, old.aliases(new))
                && let Some(missing) = self.missing(old, new, records.clone())
            {
                return Some((old, missing));
            }
        }
        None
    }

    /// Applies rules 2 and 3 to a pair that rule 1 does not allow. Returns `None` if the pair is no
    /// race.
    fn missing<'r>(
        &self,
        old: &Record,
        new: &Record,
        records: impl Iterator<Item = &'r Record> + Clone,
    ) -> Option<Missing> {
        let strong = self.both_strong(old, new);
        if strong && (old.kind.reads() || new.kind.reads() || self.follows(old, false)) {
            return None;
        }
        let witnessed = |fenced| {
            let mut readers =
                records.clone().filter(|read| read.bytes & old.bytes & new.bytes != 0);
            old.kind.writes() && readers.any(|read| self.follows_witness(read, fenced))
        };
        if witnessed(old.aliases(new) && !strong) {
            None
        } else if self.follows(old, false) || witnessed(false) {
            Some(Missing::AliasFence)
        } else if strong {
            Some(Missing::OrderOfStores)
        } else if old.order != Order::Weak && new.order != Order::Weak {
            Some(Missing::SystemScope)
        } else {
            Some(Missing::Synchronization)
        }
    }

    /// Whether the thread is ordered after `old`, by way of an alias fence if `fenced`.
    #[inline]
    pub(super) fn follows(&self, old: &Record, fenced: bool) -> bool {
        let thread_clock = self.thread_clock;
        let in_block = (old.grid, old.block) == (thread_clock.grid, thread_clock.block);
        if in_block
            && !fenced
            && (old.thread == thread_clock.thread || old.time < thread_clock.barrier_time)
        {
            return true;
        }
        let stream = self.kernels[old.grid].stream;
        thread_clock.any_clock(|clock| old.is_in(clock, stream, fenced))
    }

    /// Whether the thread is ordered after the end of the kernel that made `old`.
    #[inline]
    pub(super) fn follows_kernel(&self, old: &Record) -> bool {
        self.thread_clock.follows_end_of(self.kernels[old.grid].stream, old.grid)
    }

    fn follows_witness(&self, read: &Record, fenced: bool) -> bool {
        let may_follow_its_kernel = || {
            read.grid == self.thread_clock.grid
                || self.follows_kernel(read)
                || self.thread_clock.any_clock(|clock| clock.progress(read.grid).is_some())
        };
        read.witness && self.follows(read, fenced)
            || read.displaced_witness && may_follow_its_kernel()
    }

    /// Whether both accesses are strong, and each one's scope includes the other's thread.
    #[inline]
    pub(super) fn both_strong(&self, old: &Record, new: &Record) -> bool {
        let system_wide = old.scope == Scope::System && new.scope == Scope::System;
        old.order != Order::Weak
            && new.order != Order::Weak
            && (system_wide || self.kernels[old.grid].gpu == self.thread_clock.gpu)
    }
}
