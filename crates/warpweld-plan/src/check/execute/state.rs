//! The state of a symbolic execution, and what remains of it when the call has finished.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::check::budget::Budget;
use crate::check::clock::{ClockJoiner, Epoch, ThreadClock, VectorClock};
use crate::check::counter::{Counter, LatestPositions};
use crate::check::deadlock::BlockedOn;
use crate::check::memory::ShadowMemory;
use crate::check::ports::Ports;
use crate::check::trace::{Event, Trace};
use crate::error::Result;

/// A call that has finished with no race.
pub(in crate::check) struct Call<'a> {
    pub memory: ShadowMemory<'a>,
    /// The outcome of each event.
    pub outcomes: Vec<Outcome>,
    /// Each rank's clock when all its blocks have finished.
    pub ends: Vec<Rc<VectorClock>>,
    /// Each block's clock when it has finished.
    pub views: Vec<ThreadClock>,
}

/// What is known about an event that moved data.
#[derive(Clone, Copy, Default)]
pub(in crate::check) struct Outcome {
    /// The logical thread of the block or port queue that moved the data.
    pub thread: u32,
    /// The ranks that have begun the call before the event's first load, and before its first
    /// store.
    pub begun: [u64; 2],
}

pub(super) struct BlockState {
    /// The block's clock. The next event to run is the first that this clock does not cover.
    pub view: ThreadClock,
    /// The number of that event's signals or packet segments that have already arrived.
    pub progress: u32,
    /// The clocks that those signals publish.
    pub seen: Vec<ThreadClock>,
    pub blocked_on: Option<BlockedOn>,
}

pub(super) struct Execution<'a, 'b> {
    pub trace: &'a Trace<'a>,
    pub positions: &'b LatestPositions,
    pub budget: &'b mut Budget,
    pub blocks: Vec<BlockState>,
    pub ready: Vec<u32>,
    pub counters: Vec<Counter>,
    /// The blocks that have arrived at each barrier, by rank and barrier.
    pub arrivals: BTreeMap<(u32, u32), Vec<u32>>,
    /// The blocks that wait for each segment of packets.
    pub packet_waiters: BTreeMap<u32, Vec<u32>>,
    pub ports: Ports,
    pub join: ClockJoiner,
    pub memory: ShadowMemory<'a>,
    pub outcomes: Vec<Outcome>,
}

impl<'a, 'b> Execution<'a, 'b> {
    pub fn new(
        trace: &'a Trace<'a>,
        memory: ShadowMemory<'a>,
        positions: &'b LatestPositions,
        budget: &'b mut Budget,
    ) -> Self {
        let ranks = (0..).zip(&trace.program.ranks);
        let clocks = ranks.flat_map(|(rank, rank_program)| {
            vec![VectorClock::at_start(rank); rank_program.blocks.len()]
        });
        let blocks =
            (0..).zip(&trace.blocks).zip(clocks).map(|((thread, events), clock)| BlockState {
                view: ThreadClock { clock, own: Epoch { thread, until: events.start } },
                progress: 0,
                seen: Vec::new(),
                blocked_on: None,
            });
        let mut join = ClockJoiner::default();
        join.new_threads(trace.blocks.len());
        Self {
            trace,
            positions,
            budget,
            blocks: blocks.collect(),
            ready: (0..trace.blocks.len() as u32).rev().collect(),
            counters: (0..trace.counter_count()).map(|_| Counter::default()).collect(),
            arrivals: BTreeMap::new(),
            packet_waiters: BTreeMap::new(),
            ports: Ports::default(),
            join,
            memory,
            outcomes: vec![Outcome::default(); trace.events.len()],
        }
    }

    pub fn block(&mut self, event: &Event) -> &mut BlockState {
        &mut self.blocks[event.thread as usize]
    }

    pub fn finish(mut self) -> Result<Call<'a>> {
        let mut blocks = self.blocks.iter();
        let ends = self.trace.program.ranks.iter().map(|rank| {
            for block in blocks.by_ref().take(rank.blocks.len()) {
                self.join.view(&block.view);
                self.join.charge(self.budget)?;
            }
            self.join.finish(self.budget)
        });
        let ends = ends.collect::<Result<_>>()?;
        let views = self.blocks.into_iter().map(|block| block.view).collect();
        Ok(Call { memory: self.memory, outcomes: self.outcomes, ends, views })
    }

    /// Merges the clocks that were gathered in `join` into the clock of the event's block.
    pub fn acquire(&mut self, event: &Event) -> Result<()> {
        let clock = &mut self.blocks[event.thread as usize].view.clock;
        self.join.clock(clock);
        *clock = self.join.finish(self.budget)?;
        Ok(())
    }
}
