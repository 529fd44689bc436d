//! Sparse vector clocks: what is known to have happened, on every schedule.
//!
//! A thread is a block, a block's share of a port queue, or a lane: one cell's passage through a
//! step that stores packets. Events are numbered across the whole trace.

use std::rc::Rc;

use super::budget::Budget;
use crate::error::Result;

/// All events of `thread` that are numbered below `until`.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub thread: u32,
    pub until: u32,
}

impl Stamp {
    /// `event` of `thread`, and those before it.
    pub fn through(thread: u32, event: u32) -> Self {
        Self { thread, until: event + 1 }
    }
}

#[derive(Default)]
pub(super) struct Clock {
    /// The ranks that have begun this call, one bit each.
    pub begun: u64,
    /// In order of thread.
    stamps: Box<[Stamp]>,
}

impl Clock {
    pub fn at_start(rank: u32) -> Rc<Self> {
        Rc::new(Self { begun: 1 << rank, stamps: Box::default() })
    }

    pub fn knows(&self, stamp: Stamp) -> bool {
        let found = self.stamps.binary_search_by_key(&stamp.thread, |known| known.thread);
        found.is_ok_and(|index| self.stamps[index].until >= stamp.until)
    }
}

/// What a thread knows at some point. Its own progress is kept apart, so steps can share a clock.
#[derive(Clone)]
pub(super) struct View {
    pub clock: Rc<Clock>,
    pub own: Stamp,
}

impl View {
    pub fn knows(&self, stamp: Stamp) -> bool {
        (stamp.thread == self.own.thread && stamp.until <= self.own.until)
            || self.clock.knows(stamp)
    }
}

/// Gathers knowledge into a new clock, in time proportional to what is added.
#[derive(Default)]
pub(super) struct Join {
    until: Vec<u32>,
    threads: Vec<u32>,
    begun: u64,
    work: u64,
}

impl Join {
    /// Reserves `count` threads, and gives the first.
    pub fn new_threads(&mut self, count: usize) -> u32 {
        let first = self.until.len();
        self.until.resize(first + count, 0);
        first as u32
    }

    pub fn stamp(&mut self, Stamp { thread, until }: Stamp) {
        let known = &mut self.until[thread as usize];
        if *known == 0 && until > 0 {
            self.threads.push(thread);
        }
        *known = until.max(*known);
    }

    pub fn clock(&mut self, clock: &Clock) {
        self.begun |= clock.begun;
        self.work += clock.stamps.len() as u64 / 2 + 1;
        clock.stamps.iter().for_each(|&stamp| self.stamp(stamp));
    }

    pub fn view(&mut self, view: &View) {
        self.clock(&view.clock);
        self.stamp(view.own);
    }

    /// Pays for what was added since the last payment.
    pub fn pay(&mut self, budget: &mut Budget) -> Result<()> {
        budget.spend(std::mem::take(&mut self.work))
    }

    pub fn finish(&mut self, budget: &mut Budget) -> Result<Rc<Clock>> {
        self.pay(budget)?;
        budget.hold(self.threads.len() as u64 + 8, size_of::<Stamp>() as u64)?;
        self.threads.sort_unstable();
        let take =
            |thread| Stamp { thread, until: std::mem::take(&mut self.until[thread as usize]) };
        let stamps = self.threads.drain(..).map(take).collect();
        Ok(Rc::new(Clock { begun: std::mem::take(&mut self.begun), stamps }))
    }
}
