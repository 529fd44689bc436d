//! How far the blocks and threads of one unfinished kernel are known to have come.

use std::sync::Arc;

/// The accesses of a block, or of one of its threads, up to a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) block: u32,
    pub(super) thread: Option<u16>,
    pub(super) before: u32,
    /// Those before this time also have an alias fence on the path from them.
    pub(super) fenced_before: u32,
}

impl Part {
    /// A block sorts just before its threads.
    fn place(&self) -> (u32, Option<u16>) {
        (self.block, self.thread)
    }

    fn holds(&self, other: &Self) -> bool {
        self.place() == (other.block, None)
            && self.before >= other.before
            && self.fenced_before >= other.fenced_before
    }
}

/// It never changes, so that clocks can share it, and tell by its address that they agree.
pub(super) struct Progress {
    pub(super) stream: u32,
    pub(super) grid: u32,
    /// Sorted by place.
    parts: Vec<Part>,
    all_fenced: bool,
}

impl Progress {
    pub(super) fn new(stream: u32, grid: u32, mut parts: Vec<Part>) -> Arc<Self> {
        parts.sort_by_key(Part::place);
        parts.dedup_by(|later, kept| {
            let same = later.place() == kept.place();
            if same {
                kept.before = kept.before.max(later.before);
                kept.fenced_before = kept.fenced_before.max(later.fenced_before);
            }
            same
        });
        let mut block: Option<Part> = None;
        parts.retain(|part| {
            let implied = block.is_some_and(|block| block.holds(part));
            block = if part.thread.is_none() { Some(*part) } else { block };
            !implied
        });
        let all_fenced = parts.iter().all(|part| part.fenced_before == part.before);
        Arc::new(Self { stream, grid, parts, all_fenced })
    }

    /// Of several accounts of one kernel, of which there is at least one.
    pub(super) fn union(accounts: &[&Arc<Self>]) -> Arc<Self> {
        let first = accounts[0];
        if accounts.len() == 1 {
            return Arc::clone(first);
        }
        let parts = accounts.iter().map(|account| &account.parts[..]).collect::<Vec<_>>().concat();
        let union = Self::new(first.stream, first.grid, parts);
        let same = accounts.iter().find(|account| account.parts == union.parts);
        same.map_or(union, |same| Arc::clone(same))
    }

    pub(super) fn fence_aliases(self: &mut Arc<Self>) {
        if !self.all_fenced {
            let parts = self.parts.iter().map(|part| Part { fenced_before: part.before, ..*part });
            *self = Self::new(self.stream, self.grid, parts.collect());
        }
    }

    /// Whether it holds what a thread did at `time`, with an alias fence after that if `fenced`.
    pub(super) fn holds(&self, block: u32, thread: u16, time: u32, fenced: bool) -> bool {
        [(block, None), (block, Some(thread))].iter().any(|place| {
            self.parts.binary_search_by_key(place, Part::place).is_ok_and(|index| {
                let part = &self.parts[index];
                time < if fenced { part.fenced_before } else { part.before }
            })
        })
    }
}
