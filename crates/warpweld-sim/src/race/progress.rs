//! The part of a clock that covers one unfinished kernel: how far each of its blocks and threads
//! has come.

use std::sync::Arc;

/// The accesses of a block, or of one of its threads, before the time `before`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Prefix {
    pub(super) block: u32,
    pub(super) thread: Option<u16>,
    pub(super) before: u32,
    /// The accesses before this time also have an alias fence on the path from them.
    pub(super) fenced_before: u32,
}

impl Prefix {
    /// The sort key. A block sorts just before its threads.
    fn key(&self) -> (u32, Option<u16>) {
        (self.block, self.thread)
    }

    fn contains(&self, other: &Self) -> bool {
        self.key() == (other.block, None)
            && self.before >= other.before
            && self.fenced_before >= other.fenced_before
    }
}

/// The known prefixes of one kernel. It is immutable, so clocks can share it and compare it by
/// address.
pub(super) struct Progress {
    pub(super) stream: u32,
    pub(super) grid: u32,
    /// The prefixes, sorted by key.
    prefixes: Vec<Prefix>,
    all_fenced: bool,
}

impl Progress {
    pub(super) fn new(stream: u32, grid: u32, mut prefixes: Vec<Prefix>) -> Arc<Self> {
        prefixes.sort_by_key(Prefix::key);
        prefixes.dedup_by(|later, kept| {
            let same = later.key() == kept.key();
            if same {
                kept.before = kept.before.max(later.before);
                kept.fenced_before = kept.fenced_before.max(later.fenced_before);
            }
            same
        });
        let mut block: Option<Prefix> = None;
        prefixes.retain(|prefix| {
            let implied = block.is_some_and(|block| block.contains(prefix));
            block = if prefix.thread.is_none() { Some(*prefix) } else { block };
            !implied
        });
        let all_fenced = prefixes.iter().all(|prefix| prefix.fenced_before == prefix.before);
        Arc::new(Self { stream, grid, prefixes, all_fenced })
    }

    /// Merges one or more records of the same kernel's progress.
    pub(super) fn union(progresses: &[&Arc<Self>]) -> Arc<Self> {
        let first = progresses[0];
        if progresses.len() == 1 {
            return Arc::clone(first);
        }
        let prefixes =
            progresses.iter().map(|progress| &progress.prefixes[..]).collect::<Vec<_>>().concat();
        let union = Self::new(first.stream, first.grid, prefixes);
        let same = progresses.iter().find(|progress| progress.prefixes == union.prefixes);
        same.map_or(union, |same| Arc::clone(same))
    }

    pub(super) fn fence_aliases(self: &mut Arc<Self>) {
        if !self.all_fenced {
            let prefixes = self
                .prefixes
                .iter()
                .map(|prefix| Prefix { fenced_before: prefix.before, ..*prefix });
            *self = Self::new(self.stream, self.grid, prefixes.collect());
        }
    }

    /// Whether this contains a thread's access at `time`. If `fenced`, an alias fence must also
    /// follow that access.
    pub(super) fn contains(&self, block: u32, thread: u16, time: u32, fenced: bool) -> bool {
        [(block, None), (block, Some(thread))].iter().any(|key| {
            self.prefixes.binary_search_by_key(key, Prefix::key).is_ok_and(|index| {
                let prefix = &self.prefixes[index];
                time < if fenced { prefix.fenced_before } else { prefix.before }
            })
        })
    }
}
