//! Models the proxy's queues. Two blocks' requests on one port channel are ordered only if the
//! steps that queue them are.

use std::collections::BTreeMap;

use super::budget::Budget;
use super::clock::{ClockJoiner, Epoch, ThreadClock};
use crate::error::Result;

/// The queues of each port channel, by rank and channel.
#[derive(Default)]
pub(super) struct Ports(BTreeMap<(u32, u32), Vec<Queue>>);

/// One block's requests on one channel.
struct Queue {
    block: u32,
    thread: u32,
    /// For each request, the clock at its completion.
    requests: Vec<ThreadClock>,
}

impl Ports {
    /// Adds to `join` the completion of every request that `block` knows to be on the channel.
    pub fn drain(
        &self,
        channel: (u32, u32),
        block: &ThreadClock,
        join: &mut ClockJoiner,
        budget: &mut Budget,
    ) -> Result<()> {
        for queue in self.0.get(&channel).into_iter().flatten() {
            let is_queued = |request: &ThreadClock| {
                queue.block == block.own.thread
                    || block.knows(Epoch { thread: queue.block, ..request.own })
            };
            if let Some(last) = queue.requests[..queue.requests.partition_point(is_queued)].last() {
                join.view(last);
            }
            budget.spend(16)?;
        }
        join.charge(budget)
    }

    /// Queues `event`, and returns the clock at its completion.
    pub fn push(
        &mut self,
        channel: (u32, u32),
        event: u32,
        block: &ThreadClock,
        join: &mut ClockJoiner,
        budget: &mut Budget,
    ) -> Result<ThreadClock> {
        self.drain(channel, block, join, budget)?;
        join.view(block);
        let clock = join.finish(budget)?;
        let queues = self.0.entry(channel).or_default();
        let block = block.own.thread;
        let index = queues.iter().position(|queue| queue.block == block).unwrap_or_else(|| {
            queues.push(Queue { block, thread: join.new_threads(1), requests: Vec::new() });
            queues.len() - 1
        });
        let done = ThreadClock { clock, own: Epoch::through(queues[index].thread, event) };
        queues[index].requests.push(done.clone());
        Ok(done)
    }
}
