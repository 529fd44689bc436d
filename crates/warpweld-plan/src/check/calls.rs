//! What a plan lacks to run back to back, with each rank's caller using its buffers in between.
//!
//! Counts come out even in every call, so order passes from one call to the next only where a rank
//! finishes one and begins another. An access precedes one of the next call exactly if some rank both
//! finishes after the first and begins before the second; two calls apart, there is one more such link.
//! The next call may have another size, so a store conflicts with any earlier access to its area.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::clock::Stamp;
use super::ranks_in;
use super::trace::{Event, Trace};
use super::walk::Call;
use crate::error::Result;
use crate::program::{Action, Area, Run};

/// A rank, one of its blocks, and a peer or a channel.
pub(super) type Need = (u32, u32, u32);

#[derive(Default)]
pub(super) struct Needs {
    /// The block touches the peer's input or output, perhaps before the peer has begun.
    pub openings: BTreeSet<Need>,
    /// The same, perhaps after the peer has finished.
    pub closings: BTreeSet<Need>,
    /// The block's rank may finish with its transfer still on the channel.
    pub flushes: BTreeSet<Need>,
    /// The block stores to scratch that an earlier call may be using, unless the peer has begun.
    pub reuses: BTreeSet<Need>,
}

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.are_buffers_safe() && self.reuses.is_empty()
    }

    pub fn are_buffers_safe(&self) -> bool {
        self.openings.is_empty() && self.closings.is_empty() && self.flushes.is_empty()
    }
}

pub(super) fn find_needs(
    trace: &Trace,
    call: &Call,
    needs: &mut Needs,
    budget: &mut Budget,
) -> Result<()> {
    let moves = || {
        let events = (0..).zip(&trace.events).zip(&call.outcomes);
        events.filter(|((_, event), _)| !event.span.is_empty())
    };
    // For each scratch area of each rank: the sets of ranks that finish after one of its accesses.
    let mut uses = BTreeMap::<_, BTreeSet<u64>>::new();
    for ((index, event), outcome) in moves() {
        let (rank, block) = (event.site.rank, event.site.block);
        budget.spend(4 * call.ends.len() as u64)?;
        let stamp = Stamp::through(outcome.thread, index);
        let finishers =
            call.ends.iter().rev().fold(0, |set, end| set << 1 | u64::from(end.knows(stamp)));
        if let Action::Send(transfer) = event.action()
            && finishers >> rank & 1 == 0
        {
            needs.flushes.insert((rank, block, transfer.channel));
        }
        let (sources, destinations) = event.runs();
        for (runs, begun) in [sources, destinations].into_iter().zip(outcome.begun) {
            for run in runs {
                for &owner in trace.program.owners(&run.owner) {
                    if matches!(run.area, Area::Scratch | Area::Packets) {
                        if !is_received(trace, call, (index, event), run, owner) {
                            uses.entry((owner, run.area))
                                .or_default()
                                .insert(finishers | 1 << rank);
                        }
                    } else if owner != rank {
                        let lacks =
                            |set: u64| (set >> owner & 1 == 0).then_some((rank, block, owner));
                        needs.openings.extend(lacks(begun));
                        needs.closings.extend(lacks(finishers));
                    }
                }
            }
        }
    }
    for ((_, event), outcome) in moves() {
        let begun = outcome.begun[1];
        let begun_last_call =
            ranks_in(begun).fold(0, |set, rank| set | call.ends[rank as usize].begun);
        for run in event.runs().1 {
            let has_halves = run.area == Area::Packets || trace.program.doubles_scratch;
            for &owner in trace.program.owners(&run.owner) {
                let mut past = if has_halves { begun_last_call } else { begun };
                let Some(uses) = uses.get(&(owner, run.area)) else { continue };
                budget.spend(uses.len() as u64)?;
                for &finishers in uses {
                    if finishers & past == 0 {
                        let is_owner = finishers >> owner & 1 == 1;
                        let peer = if is_owner { owner } else { finishers.trailing_zeros() };
                        needs.reuses.insert((event.site.rank, event.site.block, peer));
                        past |= 1 << peer;
                    }
                }
            }
        }
    }
    Ok(())
}

/// Whether the event stored these packets and all were read, so that the reads stand for it.
fn is_received(
    trace: &Trace,
    call: &Call,
    (index, event): (u32, &Event),
    run: &Run,
    owner: u32,
) -> bool {
    let first = trace.cell(owner, run.area, run.chunk);
    let is_read = |cell| call.memory.has_received(cell, index);
    run.area == Area::Packets && event.span.clone().all(|offset| is_read(first + offset))
}
