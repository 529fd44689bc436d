//! What a plan lacks to run back to back, with each rank's caller using its buffers in between.
//!
//! Counts come out even in every call, so order passes from one call to the next only where a rank
//! finishes one and begins another. An access precedes one of the next call exactly if some rank both
//! finishes after the first and begins before the second; two calls apart, there is one more such link.
//! Each call may have another size, so a store conflicts with any earlier access to its area, and only
//! the links that every size has count.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::clock::Stamp;
use super::execute::Call;
use super::trace::{Event, Trace};
use super::value::ranks_in;
use crate::error::Result;
use crate::limits::MAX_RANKS;
use crate::program::{Action, Area, Program, Run};

/// A rank, one of its blocks, and a peer or a channel.
pub(super) type Need = (u32, u32, u32);

#[derive(Clone, Default)]
pub(super) struct Needs {
    /// The block touches the peer's input or output, perhaps before the peer has begun.
    pub openings: BTreeSet<Need>,
    /// The same, perhaps after the peer has finished.
    pub closings: BTreeSet<Need>,
    /// The block's transfer may still be on the channel when its rank finishes, or at its closing signal.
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

/// What calls of several sizes have shown. They may come in any order.
pub(super) struct Calls {
    needs: Needs,
    /// For each scratch area of each rank: the sets of ranks that finish after one of its accesses.
    uses: BTreeMap<(u32, Area), BTreeSet<u64>>,
    /// A rank and block, the scratch area that it stores to, and the ranks that have begun by then.
    stores: BTreeSet<([u32; 2], (u32, Area), u64)>,
    /// For each rank, those that have begun any call that it has finished.
    begun_at_end: [u64; MAX_RANKS as usize],
}

impl Calls {
    pub fn new() -> Self {
        Self {
            needs: Needs::default(),
            uses: BTreeMap::new(),
            stores: BTreeSet::new(),
            begun_at_end: [u64::MAX; MAX_RANKS as usize],
        }
    }

    /// Whether the callers' buffers are safe in the calls so far.
    pub fn are_buffers_safe(&self) -> bool {
        self.needs.are_buffers_safe()
    }

    pub fn add(&mut self, trace: &Trace, call: &Call, budget: &mut Budget) -> Result<()> {
        self.begun_at_end.iter_mut().zip(&call.ends).for_each(|(set, end)| *set &= end.begun);
        let events = (0..).zip(&trace.events).zip(&call.outcomes);
        for ((index, event), outcome) in events.filter(|((_, event), _)| !event.span.is_empty()) {
            let (rank, block) = (event.site.rank, event.site.block);
            budget.spend(4 * call.ends.len() as u64)?;
            let stamp = Stamp::through(outcome.thread, index);
            let finishers =
                call.ends.iter().rev().fold(0, |set, end| set << 1 | u64::from(end.knows(stamp)));
            let (sources, destinations) = event.runs();
            let mut needs_closing = false;
            for (is_store, runs) in [(false, sources), (true, destinations)] {
                let begun = outcome.begun[usize::from(is_store)];
                for run in runs {
                    for &owner in trace.program.owners(&run.owner) {
                        if matches!(run.area, Area::Scratch | Area::Packets) {
                            let area = (owner, run.area);
                            if !is_received(trace, call, (index, event), run, owner) {
                                self.uses.entry(area).or_default().insert(finishers | 1 << rank);
                            }
                            self.stores.extend(is_store.then_some(([rank, block], area, begun)));
                        } else if owner != rank {
                            let lacks =
                                |set: u64| (set >> owner & 1 == 0).then_some((rank, block, owner));
                            self.needs.openings.extend(lacks(begun));
                            self.needs.closings.extend(lacks(finishers));
                            needs_closing |= lacks(finishers).is_some();
                        }
                    }
                }
            }
            if let Action::Send(transfer) = event.action() {
                // A closing signal tells only what its own block knows.
                let is_done = if needs_closing {
                    call.views[event.thread as usize].knows(stamp)
                } else {
                    finishers >> rank & 1 == 1
                };
                self.needs.flushes.extend((!is_done).then_some((rank, block, transfer.channel)));
            }
        }
        Ok(())
    }

    pub fn needs(&self, program: &Program, budget: &mut Budget) -> Result<Needs> {
        let Self { uses, stores, begun_at_end, .. } = self;
        let mut needs = self.needs.clone();
        for &([rank, block], (owner, area), begun) in stores {
            let mut past = if area == Area::Packets || program.doubles_scratch {
                ranks_in(begun).fold(0, |set, rank| set | begun_at_end[rank as usize])
            } else {
                begun
            };
            for &finishers in uses.get(&(owner, area)).into_iter().flatten() {
                budget.spend(1)?;
                if finishers & past == 0 {
                    let is_owner = finishers >> owner & 1 == 1;
                    let peer = if is_owner { owner } else { finishers.trailing_zeros() };
                    needs.reuses.insert((rank, block, peer));
                    past |= 1 << peer;
                }
            }
        }
        Ok(needs)
    }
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
