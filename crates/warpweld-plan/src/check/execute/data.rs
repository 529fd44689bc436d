//! The steps that move data, and the order that their packets give.

use std::rc::Rc;

use super::state::{Outcome, Walk};
use crate::check::clock::{Clock, Stamp, View};
use crate::check::deadlock::Obstacle;
use crate::check::memory::Access;
use crate::check::trace::Event;
use crate::check::value::Value;
use crate::error::Result;
use crate::program::{Area, Reduction, Run, Transfer};

impl<'a> Walk<'a, '_> {
    pub(super) fn movement(
        &mut self,
        index: u32,
        reduction: Reduction,
        view: &View,
    ) -> Result<Option<Obstacle>> {
        let event = self.trace.event(index);
        if let Some(obstacle) = self.await_packets(event) {
            return Ok(Some(obstacle));
        }
        let clocks = self.move_data(index, view, reduction, true)?;
        if !clocks.is_empty() {
            clocks.iter().for_each(|clock| self.join.clock(clock));
            self.learn(event)?;
        }
        Ok(None)
    }

    pub(super) fn send(&mut self, index: u32, transfer: &Transfer) -> Result<Option<Obstacle>> {
        let event = self.trace.event(index);
        if event.span.is_empty() {
            return Ok(None);
        }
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
        let mut copy = self.ports.push(channel, index, &queued, &mut self.join, self.budget)?;
        // While it copies, the queue knows only its earlier requests to be done.
        copy.own.until = index;
        self.move_data(index, &copy, Reduction::Sum, transfer.awaits_packets).map(|_| None)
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
