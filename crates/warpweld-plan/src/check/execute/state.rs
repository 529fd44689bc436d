//! The state of a symbolic execution, and what remains of it when the call has finished.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::check::budget::Budget;
use crate::check::clock::{Clock, Join, Stamp, View};
use crate::check::counter::{Counter, LatestTurns};
use crate::check::deadlock::Obstacle;
use crate::check::memory::Memory;
use crate::check::ports::Ports;
use crate::check::trace::{Event, Trace};
use crate::error::Result;

/// A call that has finished with no race.
pub(in crate::check) struct Call<'a> {
    pub memory: Memory<'a>,
    /// By event.
    pub outcomes: Vec<Outcome>,
    /// What each rank knows when all its blocks have finished.
    pub ends: Vec<Rc<Clock>>,
    /// What each block knows when it has finished.
    pub views: Vec<View>,
}

/// What is known about an event that moved data.
#[derive(Clone, Copy, Default)]
pub(in crate::check) struct Outcome {
    /// The block or port queue that moved it.
    pub thread: u32,
    /// The ranks that have begun the call before its first load, and before its first store.
    pub begun: [u64; 2],
}

pub(super) struct Block {
    /// Its next event is the first that it does not know to be done.
    pub view: View,
    /// How many of that event's signals or cells of packets it already has.
    pub progress: u32,
    /// What those signals publish.
    pub seen: Vec<View>,
    pub obstacle: Option<Obstacle>,
}

pub(super) struct Walk<'a, 'b> {
    pub trace: &'a Trace<'a>,
    pub turns: &'b LatestTurns,
    pub budget: &'b mut Budget,
    pub blocks: Vec<Block>,
    pub ready: Vec<u32>,
    pub counters: Vec<Counter>,
    /// The blocks at each barrier of each rank.
    pub arrivals: BTreeMap<(u32, u32), Vec<u32>>,
    /// The blocks that wait for each cell of packets.
    pub listeners: BTreeMap<u32, Vec<u32>>,
    pub ports: Ports,
    pub join: Join,
    pub memory: Memory<'a>,
    pub outcomes: Vec<Outcome>,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub fn new(
        trace: &'a Trace<'a>,
        memory: Memory<'a>,
        turns: &'b LatestTurns,
        budget: &'b mut Budget,
    ) -> Self {
        let ranks = (0..).zip(&trace.program.ranks);
        let clocks = ranks.flat_map(|(rank, part)| vec![Clock::at_start(rank); part.blocks.len()]);
        let blocks = (0..).zip(&trace.blocks).zip(clocks).map(|((thread, events), clock)| Block {
            view: View { clock, own: Stamp { thread, until: events.start } },
            progress: 0,
            seen: Vec::new(),
            obstacle: None,
        });
        let mut join = Join::default();
        join.new_threads(trace.blocks.len());
        Self {
            trace,
            turns,
            budget,
            blocks: blocks.collect(),
            ready: (0..trace.blocks.len() as u32).rev().collect(),
            counters: (0..trace.counter_count()).map(|_| Counter::default()).collect(),
            arrivals: BTreeMap::new(),
            listeners: BTreeMap::new(),
            ports: Ports::default(),
            join,
            memory,
            outcomes: vec![Outcome::default(); trace.events.len()],
        }
    }

    pub fn block(&mut self, event: &Event) -> &mut Block {
        &mut self.blocks[event.thread as usize]
    }

    pub fn finish(mut self) -> Result<Call<'a>> {
        let mut blocks = self.blocks.iter();
        let ends = self.trace.program.ranks.iter().map(|rank| {
            for block in blocks.by_ref().take(rank.blocks.len()) {
                self.join.view(&block.view);
                self.join.pay(self.budget)?;
            }
            self.join.finish(self.budget)
        });
        let ends = ends.collect::<Result<_>>()?;
        let views = self.blocks.into_iter().map(|block| block.view).collect();
        Ok(Call { memory: self.memory, outcomes: self.outcomes, ends, views })
    }

    /// Gives the event's block what has been gathered in `join`.
    pub fn learn(&mut self, event: &Event) -> Result<()> {
        let clock = &mut self.blocks[event.thread as usize].view.clock;
        self.join.clock(clock);
        *clock = self.join.finish(self.budget)?;
        Ok(())
    }
}
