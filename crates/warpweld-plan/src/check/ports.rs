//! Port queues. Two blocks' requests on one channel have an order only if their queueing has one.

use std::collections::BTreeMap;

use super::budget::Budget;
use super::clock::{Join, Stamp, View};
use crate::error::Result;

/// The queues of each rank's channels.
#[derive(Default)]
pub(super) struct Ports(BTreeMap<(u32, u32), Vec<Queue>>);

/// One block's requests on one channel.
struct Queue {
    block: u32,
    thread: u32,
    /// What is known once each has taken effect.
    requests: Vec<View>,
}

impl Ports {
    /// Adds to `join` the effect of every request that `block` knows to be on the channel.
    pub fn drain(
        &self,
        channel: (u32, u32),
        block: &View,
        join: &mut Join,
        budget: &mut Budget,
    ) -> Result<()> {
        for queue in self.0.get(&channel).into_iter().flatten() {
            let is_queued = |request: &View| {
                queue.block == block.own.thread
                    || block.knows(Stamp { thread: queue.block, ..request.own })
            };
            if let Some(last) = queue.requests[..queue.requests.partition_point(is_queued)].last() {
                join.view(last);
            }
            budget.spend(16)?;
        }
        join.pay(budget)
    }

    /// Queues `event`, and gives what is known once it has taken effect.
    pub fn push(
        &mut self,
        channel: (u32, u32),
        event: u32,
        block: &View,
        join: &mut Join,
        budget: &mut Budget,
    ) -> Result<View> {
        self.drain(channel, block, join, budget)?;
        join.view(block);
        let clock = join.finish(budget)?;
        let queues = self.0.entry(channel).or_default();
        let block = block.own.thread;
        let index = queues.iter().position(|queue| queue.block == block).unwrap_or_else(|| {
            queues.push(Queue { block, thread: join.new_threads(1), requests: Vec::new() });
            queues.len() - 1
        });
        let done = View { clock, own: Stamp::through(queues[index].thread, event) };
        queues[index].requests.push(done.clone());
        Ok(done)
    }
}
