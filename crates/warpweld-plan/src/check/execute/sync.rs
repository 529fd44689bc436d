//! The steps that only order: barriers, signals and semaphores.

use std::mem;
use std::rc::Rc;

use super::state::Walk;
use crate::check::clock::{Clock, View};
use crate::check::deadlock::Obstacle;
use crate::check::trace::Event;
use crate::error::Result;
use crate::program::Action;

impl Walk<'_, '_> {
    pub(super) fn meet(&mut self, event: &Event, id: u32) -> Result<Option<Obstacle>> {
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

    pub(super) fn add(&mut self, index: u32, ids: &[u32], mut view: View) -> Result<()> {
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

    pub(super) fn take(
        &mut self,
        index: u32,
        ids: &[u32],
        view: &View,
    ) -> Result<Option<Obstacle>> {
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
}
