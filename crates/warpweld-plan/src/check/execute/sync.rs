//! Executes the steps that only synchronise: barriers, signals and semaphores.

use std::mem;
use std::rc::Rc;

use super::state::Execution;
use crate::check::clock::{ThreadClock, VectorClock};
use crate::check::deadlock::BlockedOn;
use crate::check::trace::Event;
use crate::error::Result;
use crate::program::Action;

impl Execution<'_, '_> {
    pub(super) fn barrier(&mut self, event: &Event, id: u32) -> Result<Option<BlockedOn>> {
        let rank = event.location.rank;
        let arrived = self.arrivals.entry((rank, id)).or_default();
        arrived.push(event.thread);
        if arrived.len() < self.trace.program.ranks[rank as usize].barriers[id as usize] as usize {
            return Ok(Some(BlockedOn::Barrier(id)));
        }
        let arrived = mem::take(arrived);
        let mut last: Option<&Rc<VectorClock>> = None;
        for &thread in &arrived {
            let view = &self.blocks[thread as usize].view;
            // Blocks that have acquired nothing since their last barrier still share that barrier's
            // clock.
            if !last.replace(&view.clock).is_some_and(|last| Rc::ptr_eq(last, &view.clock)) {
                self.join.clock(&view.clock);
                self.join.charge(self.budget)?;
            }
            self.join.epoch(view.own);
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

    pub(super) fn add(&mut self, index: u32, ids: &[u32], mut view: ThreadClock) -> Result<()> {
        let event = self.trace.event(index);
        let (rank, is_signal) = (event.location.rank, matches!(event.action(), Action::Signal(_)));
        // When a step sends several signals, receiving one proves nothing about the others.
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
            counter.add((index, position), published, self.positions, self.budget)?;
            self.ready.extend(mem::take(&mut counter.waiters));
        }
        Ok(())
    }

    pub(super) fn take(
        &mut self,
        index: u32,
        ids: &[u32],
        view: &ThreadClock,
    ) -> Result<Option<BlockedOn>> {
        let event = self.trace.event(index);
        let rank_program = &self.trace.program.ranks[event.location.rank as usize];
        let block = &mut self.blocks[event.thread as usize];
        while let Some(&id) = ids.get(block.progress as usize) {
            let (initial, sender) = match event.action() {
                Action::Wait(_) => (0, rank_program.channels[id as usize].peer),
                _ => (rank_program.semaphores[id as usize], event.location.rank),
            };
            if let Some(counter) = self.trace.counter(event, id) {
                let (counter, at) = (&mut self.counters[counter], (index, block.progress));
                if !counter.can_take(at, initial, self.positions) {
                    counter.waiters.push(event.thread);
                    return Ok(Some(BlockedOn::Count(id)));
                }
                let known = block.seen.len();
                counter.take((at, initial), view, self.positions, &mut block.seen, self.budget)?;
                if block.seen.len() == known {
                    // Whichever block sent the signal, its rank has begun.
                    block
                        .seen
                        .push(ThreadClock { clock: VectorClock::at_start(sender), own: view.own });
                }
            }
            block.progress += 1;
        }
        for view in mem::take(&mut block.seen) {
            self.join.view(&view);
            self.join.charge(self.budget)?;
        }
        self.acquire(event).map(|()| None)
    }
}
