//! Executes the steps that move data, and derives the order that their packets give.

use std::rc::Rc;

use super::state::{Execution, Outcome};
use crate::check::clock::{Epoch, ThreadClock, VectorClock};
use crate::check::deadlock::BlockedOn;
use crate::check::memory::Access;
use crate::check::trace::Event;
use crate::check::value::Value;
use crate::error::Result;
use crate::program::{BufferType, ChunkRef, Reduction, Transfer};

impl<'a> Execution<'a, '_> {
    pub(super) fn move_step(
        &mut self,
        index: u32,
        reduction: Reduction,
        view: &ThreadClock,
    ) -> Result<Option<BlockedOn>> {
        let event = self.trace.event(index);
        if let Some(blocked_on) = self.await_packets(event) {
            return Ok(Some(blocked_on));
        }
        let clocks = self.move_data(index, view, reduction, true)?;
        if !clocks.is_empty() {
            clocks.iter().for_each(|clock| self.join.clock(clock));
            self.acquire(event)?;
        }
        Ok(None)
    }

    pub(super) fn send(&mut self, index: u32, transfer: &Transfer) -> Result<Option<BlockedOn>> {
        let event = self.trace.event(index);
        if event.span.is_empty() {
            return Ok(None);
        }
        if transfer.awaits_packets {
            if let Some(blocked_on) = self.await_packets(event) {
                return Ok(Some(blocked_on));
            }
            for offset in event.span.clone().filter(|&at| self.trace.is_reliable(at)) {
                self.receive(event, offset)?;
            }
            self.acquire(event)?;
        }
        let own = Epoch::through(event.thread, index);
        let queued = ThreadClock { clock: self.block(event).view.clock.clone(), own };
        let channel = (event.location.rank, transfer.channel);
        let mut copy = self.ports.push(channel, index, &queued, &mut self.join, self.budget)?;
        // During the copy, the queue knows only that its earlier requests are complete.
        copy.own.until = index;
        self.move_data(index, &copy, Reduction::Sum, transfer.awaits_packets).map(|_| None)
    }

    fn await_packets(&mut self, event: &Event) -> Option<BlockedOn> {
        let (sources, segments) = (event.ranges().0, event.span.len() as u32);
        let block = &mut self.blocks[event.thread as usize];
        while block.progress < sources.len() as u32 * segments {
            let ChunkRef { buffer_type, chunk, .. } = sources[(block.progress / segments) as usize];
            let offset = event.span.start + block.progress % segments;
            let segment = self.trace.segment(event.location.rank, buffer_type, chunk) + offset;
            if buffer_type == BufferType::Packets && self.memory.writer(segment).is_none() {
                self.packet_waiters.entry(segment).or_default().push(event.thread);
                return Some(BlockedOn::Packets(segment));
            }
            block.progress += 1;
        }
        None
    }

    /// Adds to `join` the clocks that the event's packets at one offset publish.
    fn receive(&mut self, event: &Event, offset: u32) -> Result<()> {
        for range in
            event.ranges().0.iter().filter(|range| range.buffer_type == BufferType::Packets)
        {
            let first = self.trace.segment(event.location.rank, range.buffer_type, range.chunk);
            self.memory.receive(first + offset, &mut self.join);
            self.join.charge(self.budget)?;
        }
        Ok(())
    }

    /// Moves each of an event's segments independently, and returns the clocks that they acquired
    /// from packets.
    fn move_data(
        &mut self,
        index: u32,
        view: &ThreadClock,
        reduction: Reduction,
        awaits_packets: bool,
    ) -> Result<Vec<Rc<VectorClock>>> {
        let event = self.trace.event(index);
        let (sources, destinations) = event.ranges();
        let has_packets = |ranges: &[ChunkRef]| {
            ranges.iter().any(|range| range.buffer_type == BufferType::Packets)
        };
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
            for range in sources {
                for segment in self.trace.segments(range).map(|first| first + offset) {
                    let value = if receives && range.buffer_type == BufferType::Packets {
                        self.memory.load_awaited(segment)
                    } else {
                        self.memory.load(segment, view, self.budget)?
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

    fn store(
        &mut self,
        ranges: &'a [ChunkRef],
        offset: u32,
        value: Value,
        view: &ThreadClock,
    ) -> Result<()> {
        for range in ranges {
            for segment in self.trace.segments(range).map(|first| first + offset) {
                if range.buffer_type == BufferType::Packets {
                    self.memory.store_packets(segment, value, view, self.budget)?;
                    self.ready.extend(self.packet_waiters.remove(&segment).into_iter().flatten());
                } else {
                    self.memory.store(segment, value, view, self.budget)?;
                }
            }
        }
        Ok(())
    }
}
