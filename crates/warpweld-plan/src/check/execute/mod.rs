//! Executes one call symbolically. Each block advances only as far as it is sure to get on every
//! schedule.

mod data;
mod state;
mod sync;

use std::collections::BTreeSet;
use std::mem;

pub(super) use self::state::Call;
use self::state::Execution;
use super::budget::Budget;
use super::counter::LatestPositions;
use super::deadlock::{self, BlockedOn};
use super::memory::ShadowMemory;
use super::trace::Trace;
use crate::error::Result;
use crate::program::Action;

/// Repeats the execution until it confirms what it assumed about the order of counter operations
/// and of repeated packet stores.
pub(super) fn execute<'a>(trace: &'a Trace<'a>, budget: &mut Budget) -> Result<Call<'a>> {
    let (mut positions, mut unordered_packets) = (LatestPositions::new(), BTreeSet::new());
    let held = budget.held();
    loop {
        let mut execution = Execution::new(
            trace,
            ShadowMemory::new(trace, unordered_packets.clone()),
            &positions,
            budget,
        );
        execution.run()?;
        let counters = mem::take(&mut execution.counters);
        let call = execution.finish()?;
        let revised = counters.iter().filter(|counter| counter.revise(&mut positions)).count();
        if revised == 0 && call.memory.unordered_packets == unordered_packets {
            call.memory.require_no_uninitialized_load()?;
            return Ok(call);
        }
        unordered_packets = call.memory.unordered_packets;
        // The next execution starts with only the trace's memory held.
        budget.release();
        budget.hold(held, 1)?;
    }
}

impl Execution<'_, '_> {
    fn run(&mut self) -> Result<()> {
        while let Some(thread) = self.ready.pop() {
            self.budget.spend(16)?;
            let thread = thread as usize;
            self.blocks[thread].blocked_on = None;
            for index in self.blocks[thread].view.own.until..self.trace.blocks[thread].end {
                let blocked_on = self.step(index)?;
                let block = &mut self.blocks[thread];
                block.blocked_on = blocked_on;
                if blocked_on.is_some() {
                    break;
                }
                (block.view.own.until, block.progress) = (index + 1, 0);
            }
        }
        let stalls: Vec<_> = self
            .blocks
            .iter()
            .map(|block| Some((block.view.own.until, block.blocked_on?)))
            .collect();
        deadlock::require_none(self.trace, &stalls, !self.positions.is_empty())
    }

    /// Executes one event. Returns what its block must wait for, if the event cannot complete yet.
    fn step(&mut self, index: u32) -> Result<Option<BlockedOn>> {
        let event = self.trace.event(index);
        let view = self.block(event).view.clone();
        match event.action() {
            Action::Nop | Action::Pipeline(_) => {}
            Action::Barrier(id) => return self.barrier(event, *id),
            Action::Wait(ids) | Action::Acquire(ids) => return self.take(index, ids, &view),
            Action::Signal(ids) | Action::Release(ids) => self.add(index, ids, view)?,
            Action::Flush(ids) => {
                for &id in ids {
                    self.ports.drain(
                        (event.location.rank, id),
                        &view,
                        &mut self.join,
                        self.budget,
                    )?;
                }
                self.acquire(event)?;
            }
            Action::Move(data) => return self.move_step(index, data.reduction, &view),
            Action::Send(transfer) => return self.send(index, transfer),
        }
        Ok(None)
    }
}
