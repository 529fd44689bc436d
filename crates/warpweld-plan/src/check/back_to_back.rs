//! Finds the synchronisation that a plan lacks for back-to-back calls, between which each rank's
//! caller uses its own buffers.
//!
//! Every call leaves its counters balanced, so the only order between two calls comes from a rank
//! that finishes one and begins the next. An access therefore precedes an access of the next call
//! if and only if some rank finishes after the first access and begins before the second. For
//! accesses that are two calls apart, the chain has one more such link.
//!
//! Each call may have a different size. So a store conflicts with any earlier access to the same
//! buffer, and only the links that exist at every size count.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::clock::Epoch;
use super::execute::Call;
use super::trace::{Event, Trace};
use super::value::ranks_in;
use crate::error::Result;
use crate::limits::MAX_RANKS;
use crate::program::{Action, BufferType, ChunkRef, Program};

/// A rank, one of its blocks, and a peer or a channel.
pub(super) type SyncPoint = (u32, u32, u32);

/// The synchronisation that must be added, by the block that needs it.
#[derive(Clone, Default)]
pub(super) struct MissingSync {
    /// The block touches the peer's input or output, perhaps before the peer has begun.
    pub openings: BTreeSet<SyncPoint>,
    /// The block touches the peer's input or output, perhaps after the peer has finished.
    pub closings: BTreeSet<SyncPoint>,
    /// The block's transfer may still be queued on the channel when its rank finishes, or when the
    /// block sends its closing signal.
    pub flushes: BTreeSet<SyncPoint>,
    /// The block stores to scratch that an earlier call may still be using, unless the peer has
    /// begun this call.
    pub reuses: BTreeSet<SyncPoint>,
}

impl MissingSync {
    pub fn is_empty(&self) -> bool {
        self.are_buffers_safe() && self.reuses.is_empty()
    }

    pub fn are_buffers_safe(&self) -> bool {
        self.openings.is_empty() && self.closings.is_empty() && self.flushes.is_empty()
    }
}

/// What the checked calls of several sizes have shown. At run time, those sizes may follow each
/// other in any order.
pub(super) struct CallHistory {
    needs: MissingSync,
    /// For each scratch buffer of each rank, and each access to it, the set of ranks that finish
    /// after that access.
    uses: BTreeMap<(u32, BufferType), BTreeSet<u64>>,
    /// Each store to scratch: its rank and block, the buffer, and the set of ranks that have begun
    /// by then.
    stores: BTreeSet<([u32; 2], (u32, BufferType), u64)>,
    /// For each rank, the set of ranks that have always begun a call by the time this rank finishes
    /// it.
    begun_at_end: [u64; MAX_RANKS as usize],
}

impl CallHistory {
    pub fn new() -> Self {
        Self {
            needs: MissingSync::default(),
            uses: BTreeMap::new(),
            stores: BTreeSet::new(),
            begun_at_end: [u64::MAX; MAX_RANKS as usize],
        }
    }

    /// Returns whether the callers' buffers are safe in all the calls that were added so far.
    pub fn are_buffers_safe(&self) -> bool {
        self.needs.are_buffers_safe()
    }

    pub fn add(&mut self, trace: &Trace, call: &Call, budget: &mut Budget) -> Result<()> {
        self.begun_at_end.iter_mut().zip(&call.ends).for_each(|(set, end)| *set &= end.begun);
        let events = (0..).zip(&trace.events).zip(&call.outcomes);
        for ((index, event), outcome) in events.filter(|((_, event), _)| !event.span.is_empty()) {
            let (rank, block) = (event.location.rank, event.location.block);
            budget.spend(4 * call.ends.len() as u64)?;
            let epoch = Epoch::through(outcome.thread, index);
            let finishers =
                call.ends.iter().rev().fold(0, |set, end| set << 1 | u64::from(end.knows(epoch)));
            let (sources, destinations) = event.ranges();
            let mut needs_closing = false;
            for (is_store, ranges) in [(false, sources), (true, destinations)] {
                let begun = outcome.begun[usize::from(is_store)];
                for range in ranges {
                    for &owner in trace.program.owners(&range.owner) {
                        if matches!(range.buffer_type, BufferType::Scratch | BufferType::Packets) {
                            let buffer_type = (owner, range.buffer_type);
                            if !is_received(trace, call, (index, event), range, owner) {
                                self.uses
                                    .entry(buffer_type)
                                    .or_default()
                                    .insert(finishers | 1 << rank);
                            }
                            self.stores.extend(is_store.then_some((
                                [rank, block],
                                buffer_type,
                                begun,
                            )));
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
                // A closing signal publishes only what its own block knows.
                let is_done = if needs_closing {
                    call.views[event.thread as usize].knows(epoch)
                } else {
                    finishers >> rank & 1 == 1
                };
                self.needs.flushes.extend((!is_done).then_some((rank, block, transfer.channel)));
            }
        }
        Ok(())
    }

    pub fn needs(&self, program: &Program, budget: &mut Budget) -> Result<MissingSync> {
        let Self { uses, stores, begun_at_end, .. } = self;
        let mut needs = self.needs.clone();
        for &([rank, block], (owner, buffer_type), begun) in stores {
            let mut past = if buffer_type == BufferType::Packets || program.doubles_scratch {
                ranks_in(begun).fold(0, |set, rank| set | begun_at_end[rank as usize])
            } else {
                begun
            };
            for &finishers in uses.get(&(owner, buffer_type)).into_iter().flatten() {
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

/// Returns whether the event stored these packets and all of them were read. Those reads then prove
/// that the store is complete.
fn is_received(
    trace: &Trace,
    call: &Call,
    (index, event): (u32, &Event),
    range: &ChunkRef,
    owner: u32,
) -> bool {
    let first = trace.segment(owner, range.buffer_type, range.chunk);
    let is_read = |segment| call.memory.has_received(segment, index);
    range.buffer_type == BufferType::Packets
        && event.span.clone().all(|offset| is_read(first + offset))
}
