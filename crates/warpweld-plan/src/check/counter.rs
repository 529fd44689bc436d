//! The counter of a channel or a semaphore, and the order that it gives however signals are matched
//! with waits.
//!
//! A signal or a release is an *add*, and a wait or an acquire is a *take*. Each has a *latest
//! position* among those of its kind: their total number, less the number that are known to follow
//! it. A take is sure to succeed once the count covers its latest position. A take that is known to
//! follow `k - 1` others has seen every add whose latest position is `k` or less.
//!
//! Latest positions depend on the order that they help to prove. So an execution assumes some
//! positions, at first those in which it happens to meet the events, and is repeated with later
//! positions until it confirms them. That is sound: the first event to come later than assumed
//! would contradict order that was derived from events that did not.

use std::collections::BTreeMap;

use super::budget::Budget;
use super::clock::{Epoch, ThreadClock};
use crate::error::Result;

/// An event, and an index into its list of channels or semaphores.
pub(super) type Use = (u32, u32);

/// The latest positions that an earlier execution found to be later than it had assumed.
pub(super) type LatestPositions = BTreeMap<Use, u32>;

#[derive(Default)]
pub(super) struct Counter {
    adds: Operations,
    takes: Operations,
    /// The clock that each add publishes.
    views: Vec<ThreadClock>,
    /// The blocks that are waiting for the count to grow.
    pub waiters: Vec<u32>,
}

impl Counter {
    pub fn add(
        &mut self,
        at: Use,
        view: ThreadClock,
        positions: &LatestPositions,
        budget: &mut Budget,
    ) -> Result<()> {
        self.adds.push(at, &view, positions, budget)?;
        self.views.push(view);
        Ok(())
    }

    pub fn can_take(&self, at: Use, initial: u32, positions: &LatestPositions) -> bool {
        self.takes.latest(at, positions) <= initial + self.views.len() as u32
    }

    /// Takes one from the count, and appends to `seen` the clocks that the taker acquires.
    pub fn take(
        &mut self,
        (at, initial): (Use, u32),
        view: &ThreadClock,
        positions: &LatestPositions,
        seen: &mut Vec<ThreadClock>,
        budget: &mut Budget,
    ) -> Result<()> {
        let adds = (self.takes.push(at, view, positions, budget)? + 1).saturating_sub(initial);
        if self.adds.is_unordered {
            budget.hold(self.views.len() as u64, size_of::<ThreadClock>() as u64)?;
            let certain = self.adds.list.iter().zip(&self.views).filter(|x| x.0.latest <= adds);
            seen.extend(certain.map(|(_, view)| view.clone()));
        } else if adds > 0 {
            seen.push(self.views[adds as usize - 1].clone());
        }
        Ok(())
    }

    /// Records the positions that may be later than this execution assumed, and returns whether
    /// there are any.
    pub fn revise(&self, positions: &mut LatestPositions) -> bool {
        let mut is_revised = false;
        for side in [&self.adds, &self.takes].into_iter().filter(|side| side.is_unordered) {
            for operation in &side.list {
                let latest = side.list.len() as u32 - operation.followers;
                is_revised |= latest > operation.latest;
                positions.insert(operation.at, latest.max(operation.latest));
            }
        }
        is_revised
    }
}

/// A counter's adds, or its takes, in the order in which the execution met them.
#[derive(Default)]
struct Operations {
    list: Vec<Operation>,
    /// While this is false, each entry follows all earlier entries, and `followers` is not
    /// maintained.
    is_unordered: bool,
}

struct Operation {
    at: Use,
    thread: u32,
    latest: u32,
    followers: u32,
}

impl Operations {
    fn latest(&self, at: Use, positions: &LatestPositions) -> u32 {
        positions.get(&at).map_or(0, |&operation| operation).max(self.list.len() as u32 + 1)
    }

    /// Appends an entry, and returns the number of entries that it is known to follow.
    fn push(
        &mut self,
        at: Use,
        view: &ThreadClock,
        positions: &LatestPositions,
        budget: &mut Budget,
    ) -> Result<u32> {
        let (thread, latest, count) =
            (view.own.thread, self.latest(at, positions), self.list.len() as u32);
        let is_known = |operation: &Operation| {
            operation.thread == thread
                || view.knows(Epoch::through(operation.thread, operation.at.0))
        };
        if !self.is_unordered && (latest > count + 1 || !self.list.last().is_none_or(is_known)) {
            self.is_unordered = true;
            (0..count)
                .rev()
                .zip(&mut self.list)
                .for_each(|(after, operation)| operation.followers = after);
        }
        let mut known = count;
        if self.is_unordered {
            budget.spend(4 * u64::from(count))?;
            let earlier = self.list.iter_mut().filter(|operation| is_known(operation));
            known = earlier.map(|operation| operation.followers += 1).count() as u32;
        }
        // Most counters are used once or twice in a call.
        self.list.reserve_exact(self.list.is_empty().into());
        self.list.push(Operation { at, thread, latest, followers: 0 });
        Ok(known)
    }
}
