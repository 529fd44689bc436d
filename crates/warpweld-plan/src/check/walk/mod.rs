//! Follows every block through one call, each as far as it is sure to get.

mod data;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::rc::Rc;

use super::budget::Budget;
use super::clock::{Clock, Join, Stamp, View};
use super::counter::{Counter, LatestTurns};
use super::memory::Memory;
use super::ports::Ports;
use super::stuck::{self, Obstacle};
use super::trace::{Event, Trace};
use crate::error::Result;
use crate::program::Action;

/// A call that has finished with no race.
pub(super) struct Call<'a> {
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
pub(super) struct Outcome {
    /// The block or port queue that moved it.
    pub thread: u32,
    /// The ranks that have begun the call before its first load, and before its first store.
    pub begun: [u64; 2],
}

/// Walks until a walk bears out the order that it assumed, of turns and of repeated packets.
pub(super) fn follow<'a>(trace: &'a Trace<'a>, budget: &mut Budget) -> Result<Call<'a>> {
    let (mut turns, mut contested) = (LatestTurns::new(), BTreeSet::new());
    let held = budget.held();
    loop {
        let mut walk = Walk::new(trace, Memory::new(trace, contested.clone()), &turns, budget);
        walk.run()?;
        let counters = mem::take(&mut walk.counters);
        let call = walk.finish()?;
        let revised = counters.iter().filter(|counter| counter.revise(&mut turns)).count();
        if revised == 0 && call.memory.contested == contested {
            call.memory.require_no_blind_load()?;
            return Ok(call);
        }
        contested = call.memory.contested;
        // The next walk takes as much again.
        budget.release();
        budget.hold(held, 1)?;
    }
}

struct Block {
    /// Its next event is the first that it does not know to be done.
    view: View,
    /// How many of that event's signals or cells of packets it already has.
    progress: u32,
    /// What those signals publish.
    seen: Vec<View>,
    obstacle: Option<Obstacle>,
}

struct Walk<'a, 'b> {
    trace: &'a Trace<'a>,
    turns: &'b LatestTurns,
    budget: &'b mut Budget,
    blocks: Vec<Block>,
    ready: Vec<u32>,
    counters: Vec<Counter>,
    /// The blocks at each barrier of each rank.
    arrivals: BTreeMap<(u32, u32), Vec<u32>>,
    /// The blocks that wait for each cell of packets.
    listeners: BTreeMap<u32, Vec<u32>>,
    ports: Ports,
    join: Join,
    memory: Memory<'a>,
    outcomes: Vec<Outcome>,
}

impl<'a, 'b> Walk<'a, 'b> {
    fn new(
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

    fn block(&mut self, event: &Event) -> &mut Block {
        &mut self.blocks[event.thread as usize]
    }

    fn run(&mut self) -> Result<()> {
        while let Some(thread) = self.ready.pop() {
            self.budget.spend(16)?;
            let thread = thread as usize;
            self.blocks[thread].obstacle = None;
            for index in self.blocks[thread].view.own.until..self.trace.blocks[thread].end {
                let obstacle = self.step(index)?;
                let block = &mut self.blocks[thread];
                block.obstacle = obstacle;
                if obstacle.is_some() {
                    break;
                }
                (block.view.own.until, block.progress) = (index + 1, 0);
            }
        }
        let stops: Vec<_> =
            self.blocks.iter().map(|block| Some((block.view.own.until, block.obstacle?))).collect();
        stuck::require_none(self.trace, &stops, !self.turns.is_empty())
    }

    fn finish(mut self) -> Result<Call<'a>> {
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

    fn step(&mut self, index: u32) -> Result<Option<Obstacle>> {
        let event = self.trace.event(index);
        let view = self.block(event).view.clone();
        match event.action() {
            Action::Nothing | Action::Pipeline(_) => {}
            Action::Barrier(id) => return self.meet(event, *id),
            Action::Wait(ids) | Action::Acquire(ids) => return self.take(index, ids, &view),
            Action::Signal(ids) | Action::Release(ids) => self.add(index, ids, view)?,
            Action::Flush(ids) => {
                for &id in ids {
                    self.ports.drain((event.site.rank, id), &view, &mut self.join, self.budget)?;
                }
                self.learn(event)?;
            }
            Action::Move(data) => return self.movement(index, data.reduction, &view),
            Action::Send(transfer) => return self.send(index, transfer),
        }
        Ok(None)
    }

    /// Gives the event's block what has been gathered in `join`.
    fn learn(&mut self, event: &Event) -> Result<()> {
        let clock = &mut self.blocks[event.thread as usize].view.clock;
        self.join.clock(clock);
        *clock = self.join.finish(self.budget)?;
        Ok(())
    }
}
