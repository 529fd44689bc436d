//! Follows every block through one call, each as far as it is sure to get.

mod data;
mod state;
mod sync;

use std::collections::BTreeSet;
use std::mem;

pub(super) use self::state::Call;
use self::state::Walk;
use super::budget::Budget;
use super::counter::LatestTurns;
use super::deadlock::{self, Obstacle};
use super::memory::Memory;
use super::trace::Trace;
use crate::error::Result;
use crate::program::Action;

/// Walks until a walk bears out the order that it assumed, of turns and of repeated packets.
pub(super) fn execute<'a>(trace: &'a Trace<'a>, budget: &mut Budget) -> Result<Call<'a>> {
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

impl Walk<'_, '_> {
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
        deadlock::require_none(self.trace, &stops, !self.turns.is_empty())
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
}
