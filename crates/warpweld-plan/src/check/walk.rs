//! Follows every block through one call, each as far as it is sure to get.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::rc::Rc;

use super::budget::Budget;
use super::clock::{Clock, Join, Stamp, View};
use super::counter::{Counter, LatestTurns};
use super::memory::{Access, Memory};
use super::ports::Ports;
use super::stuck::{self, Obstacle};
use super::trace::{Event, Trace};
use super::value::Value;
use crate::error::Result;
use crate::program::{Action, Area, Reduction, Run};

/// A call that has finished with no race.
pub(super) struct Call<'a> {
    pub memory: Memory<'a>,
    /// By event.
    pub outcomes: Vec<Outcome>,
    /// What each rank knows when all its blocks have finished.
    pub ends: Vec<Rc<Clock>>,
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
        Ok(Call { memory: self.memory, outcomes: self.outcomes, ends })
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
            Action::Move(data) => {
                if let Some(obstacle) = self.await_packets(event) {
                    return Ok(Some(obstacle));
                }
                let clocks = self.move_data(index, &view, data.reduction, true)?;
                if !clocks.is_empty() {
                    clocks.iter().for_each(|clock| self.join.clock(clock));
                    self.learn(event)?;
                }
            }
            Action::Send(_) if event.span.is_empty() => {}
            Action::Send(transfer) => {
                if transfer.awaits_packets {
                    if let Some(obstacle) = self.await_packets(event) {
                        return Ok(Some(obstacle));
                    }
                    for offset in event.span.clone().filter(|&at| self.trace.is_reliable(at)) {
                        self.receive(event, offset)?;
                    }
                    self.learn(event)?;
                }
                let own = Stamp::through(event.thread, index);
                let queued = View { clock: self.block(event).view.clock.clone(), own };
                let channel = (event.site.rank, transfer.channel);
                let mut copy =
                    self.ports.push(channel, index, &queued, &mut self.join, self.budget)?;
                copy.own.until = index;
                self.move_data(index, &copy, Reduction::Sum, transfer.awaits_packets)?;
            }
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

    fn meet(&mut self, event: &Event, id: u32) -> Result<Option<Obstacle>> {
        let rank = event.site.rank;
        let arrived = self.arrivals.entry((rank, id)).or_default();
        arrived.push(event.thread);
        if arrived.len() < self.trace.program.ranks[rank as usize].barriers[id as usize] as usize {
            return Ok(Some(Obstacle::Barrier(id)));
        }
        let arrived = mem::take(arrived);
        let mut last: Option<&Rc<Clock>> = None;
        for &thread in &arrived {
            let view = &self.blocks[thread as usize].view;
            // Blocks that have learned nothing since their last barrier still share its clock.
            if !last.replace(&view.clock).is_some_and(|last| Rc::ptr_eq(last, &view.clock)) {
                self.join.clock(&view.clock);
                self.join.pay(self.budget)?;
            }
            self.join.stamp(view.own);
        }
        let clock = self.join.finish(self.budget)?;
        for thread in arrived {
            let view = &mut self.blocks[thread as usize].view;
            view.clock = clock.clone();
            if thread != event.thread {
                view.own.until += 1;
                self.ready.push(thread);
            }
        }
        Ok(None)
    }

    fn add(&mut self, index: u32, ids: &[u32], mut view: View) -> Result<()> {
        let event = self.trace.event(index);
        let (rank, is_signal) = (event.site.rank, matches!(event.action(), Action::Signal(_)));
        // One of several signals says nothing about the others.
        view.own.until += u32::from(ids.len() == 1);
        for (position, &id) in (0..).zip(ids) {
            let Some(counter) = self.trace.counter(event, id) else { continue };
            let channels = &self.trace.program.ranks[rank as usize].channels;
            let published = if is_signal && channels[id as usize].is_port {
                self.ports.push((rank, id), index, &view, &mut self.join, self.budget)?
            } else {
                view.clone()
            };
            let counter = &mut self.counters[counter];
            counter.add((index, position), published, self.turns, self.budget)?;
            self.ready.extend(mem::take(&mut counter.sleepers));
        }
        Ok(())
    }

    fn take(&mut self, index: u32, ids: &[u32], view: &View) -> Result<Option<Obstacle>> {
        let event = self.trace.event(index);
        let part = &self.trace.program.ranks[event.site.rank as usize];
        let block = &mut self.blocks[event.thread as usize];
        while let Some(&id) = ids.get(block.progress as usize) {
            let (initial, sender) = match event.action() {
                Action::Wait(_) => (0, part.channels[id as usize].peer),
                _ => (part.semaphores[id as usize], event.site.rank),
            };
            if let Some(counter) = self.trace.counter(event, id) {
                let (counter, at) = (&mut self.counters[counter], (index, block.progress));
                if !counter.can_take(at, initial, self.turns) {
                    counter.sleepers.push(event.thread);
                    return Ok(Some(Obstacle::Count(id)));
                }
                let known = block.seen.len();
                counter.take((at, initial), view, self.turns, &mut block.seen, self.budget)?;
                if block.seen.len() == known {
                    // Whichever block sent the signal, its rank has begun.
                    block.seen.push(View { clock: Clock::at_start(sender), own: view.own });
                }
            }
            block.progress += 1;
        }
        for view in mem::take(&mut block.seen) {
            self.join.view(&view);
            self.join.pay(self.budget)?;
        }
        self.learn(event).map(|()| None)
    }

    fn await_packets(&mut self, event: &Event) -> Option<Obstacle> {
        let (sources, cells) = (event.runs().0, event.span.len() as u32);
        let block = &mut self.blocks[event.thread as usize];
        while block.progress < sources.len() as u32 * cells {
            let Run { area, chunk, .. } = sources[(block.progress / cells) as usize];
            let offset = event.span.start + block.progress % cells;
            let cell = self.trace.cell(event.site.rank, area, chunk) + offset;
            if area == Area::Packets && self.memory.writer(cell).is_none() {
                self.listeners.entry(cell).or_default().push(event.thread);
                return Some(Obstacle::Packets(cell));
            }
            block.progress += 1;
        }
        None
    }

    /// Adds to `join` what the event's packets at one offset prove.
    fn receive(&mut self, event: &Event, offset: u32) -> Result<()> {
        for run in event.runs().0.iter().filter(|run| run.area == Area::Packets) {
            let first = self.trace.cell(event.site.rank, run.area, run.chunk);
            self.memory.receive(first + offset, &mut self.join);
            self.join.pay(self.budget)?;
        }
        Ok(())
    }

    /// Moves an event's cells, each on its own, and gives what each has learned from packets.
    fn move_data(
        &mut self,
        index: u32,
        view: &View,
        reduction: Reduction,
        awaits_packets: bool,
    ) -> Result<Vec<Rc<Clock>>> {
        let event = self.trace.event(index);
        let (sources, destinations) = event.runs();
        let has_packets = |runs: &[Run]| runs.iter().any(|run| run.area == Area::Packets);
        let (receives, publishes) =
            (awaits_packets && has_packets(sources), has_packets(destinations));
        let mut outcome = Outcome { thread: view.own.thread, begun: [view.clock.begun, u64::MAX] };
        let mut learned = Vec::new();
        for offset in event.span.clone() {
            // Only stores depend on the packets. A plain load may be made before they arrive.
            let mut loaded = view.clone();
            if receives {
                self.receive(event, offset)?;
                self.join.clock(&view.clock);
                loaded.clock = self.join.finish(self.budget)?;
                learned.extend(self.trace.is_reliable(offset).then(|| loaded.clock.clone()));
            }
            outcome.begun[1] &= loaded.clock.begun;
            let lane = publishes.then(|| self.join.new_threads(1));
            self.memory
                .begin(Access { event: index, thread: outcome.thread, offset, lane }, &loaded);
            let mut total: Option<Value> = None;
            for run in sources {
                for cell in self.trace.cells(run).map(|first| first + offset) {
                    let value = if receives && run.area == Area::Packets {
                        self.memory.load_awaited(cell)
                    } else {
                        self.memory.load(cell, view, self.budget)?
                    };
                    total =
                        Some(total.map_or(value, |x| x.combine(value, reduction, index, offset)));
                }
            }
            self.store(destinations, offset, total.unwrap_or(Value::Unwritten), &loaded)?;
        }
        self.outcomes[index as usize] = outcome;
        Ok(learned)
    }

    fn store(&mut self, runs: &'a [Run], offset: u32, value: Value, view: &View) -> Result<()> {
        for run in runs {
            for cell in self.trace.cells(run).map(|first| first + offset) {
                if run.area == Area::Packets {
                    self.memory.store_packets(cell, value, view, self.budget)?;
                    self.ready.extend(self.listeners.remove(&cell).into_iter().flatten());
                } else {
                    self.memory.store(cell, value, view, self.budget)?;
                }
            }
        }
        Ok(())
    }
}
