//! Sparse vector clocks, which record what is known to have happened on every schedule.
//!
//! A logical thread is one of three things: a block, a block's requests on one port channel, or a
//! *lane*. A lane stands for the loads of one segment in a step that stores packets. Events are
//! numbered across the whole trace.

use std::rc::Rc;

use super::budget::Budget;
use crate::error::Result;

/// One entry of a vector clock. It covers all events of `thread` that are numbered below `until`.
#[derive(Clone, Copy)]
pub(super) struct Epoch {
    pub thread: u32,
    pub until: u32,
}

impl Epoch {
    /// Covers `event` of `thread`, and the thread's earlier events.
    pub fn through(thread: u32, event: u32) -> Self {
        Self { thread, until: event + 1 }
    }
}

#[derive(Default)]
pub(super) struct VectorClock {
    /// The ranks that have begun this call, one bit each.
    pub begun: u64,
    /// The entries, sorted by thread.
    epochs: Box<[Epoch]>,
}

impl VectorClock {
    pub fn at_start(rank: u32) -> Rc<Self> {
        Rc::new(Self { begun: 1 << rank, epochs: Box::default() })
    }

    pub fn knows(&self, epoch: Epoch) -> bool {
        let found = self.epochs.binary_search_by_key(&epoch.thread, |known| known.thread);
        found.is_ok_and(|index| self.epochs[index].until >= epoch.until)
    }
}

/// What a thread knows at some point. Its own progress is stored separately, so that many steps can
/// share one vector clock.
#[derive(Clone)]
pub(super) struct ThreadClock {
    pub clock: Rc<VectorClock>,
    pub own: Epoch,
}

impl ThreadClock {
    pub fn knows(&self, epoch: Epoch) -> bool {
        (epoch.thread == self.own.thread && epoch.until <= self.own.until)
            || self.clock.knows(epoch)
    }
}

/// Joins clocks into a new one, in time proportional to what is added.
#[derive(Default)]
pub(super) struct ClockJoiner {
    until: Vec<u32>,
    threads: Vec<u32>,
    begun: u64,
    work: u64,
}

impl ClockJoiner {
    /// Reserves `count` thread ids, and returns the first.
    pub fn new_threads(&mut self, count: usize) -> u32 {
        let first = self.until.len();
        self.until.resize(first + count, 0);
        first as u32
    }

    pub fn epoch(&mut self, Epoch { thread, until }: Epoch) {
        let known = &mut self.until[thread as usize];
        if *known == 0 && until > 0 {
            self.threads.push(thread);
        }
        *known = until.max(*known);
    }

    pub fn clock(&mut self, clock: &VectorClock) {
        self.begun |= clock.begun;
        self.work += clock.epochs.len() as u64 / 2 + 1;
        clock.epochs.iter().for_each(|&epoch| self.epoch(epoch));
    }

    pub fn view(&mut self, view: &ThreadClock) {
        self.clock(&view.clock);
        self.epoch(view.own);
    }

    /// Charges the budget for the work since the last charge.
    pub fn charge(&mut self, budget: &mut Budget) -> Result<()> {
        budget.spend(std::mem::take(&mut self.work))
    }

    pub fn finish(&mut self, budget: &mut Budget) -> Result<Rc<VectorClock>> {
        self.charge(budget)?;
        budget.hold(self.threads.len() as u64 + 8, size_of::<Epoch>() as u64)?;
        self.threads.sort_unstable();
        let take =
            |thread| Epoch { thread, until: std::mem::take(&mut self.until[thread as usize]) };
        let epochs = self.threads.drain(..).map(take).collect();
        Ok(Rc::new(VectorClock { begun: std::mem::take(&mut self.begun), epochs }))
    }
}
