//! Checks accesses to device memory against PTX's memory model.
//!
//! The simulator's memory is sequentially consistent, so a missing fence changes no result here.
//! Instead each thread has a [`Viewpoint`] that says what it is ordered after, and each byte has
//! [`Record`]s of its last write and the reads since. [`rules`] says which pairs are races.
//!
//! It would rather miss a race than invent one:
//! - Memory that another process shares, and host memory, are not checked, because their other
//!   users cannot be seen. A strong load there counts as reading every strong store made there.
//! - Nor are a copy engine's accesses. A strong load from memory that it has written to counts the same.
//! - What any host thread has waited for, all have.
//! - A byte remembers only a few of one kernel's unordered readers, and nothing from before its
//!   last write.
//! - Strong accesses may race with each other whatever their sizes.
//!
//! Warp instructions and mbarriers order no device memory, and shared memory is not checked.

mod barrier;
mod clock;
mod host;
mod kernel;
mod progress;
mod record;
mod report;
mod rules;
mod shadow;
mod viewpoint;

pub(crate) use barrier::ClusterBarrier;
pub(crate) use clock::Clock;
pub(crate) use host::Host;
pub(crate) use kernel::Boundaries;
pub(crate) use viewpoint::Viewpoint;

use std::rc::Rc;

use crate::memory::{AddressSpace, split};
use crate::numbered::{Numbered, get_or_insert};
use crate::{Access, Kind, Order};
use barrier::BlockBarriers;
use kernel::Kernels;
use record::Record;
use rules::{Judge, Missing};
use shadow::Shadow;
use viewpoint::{Message, Route};

/// Two accesses that nothing orders.
pub(crate) struct Race {
    pub(crate) report: String,
    /// Whether both are stores, from different streams. Ranks that make different calls cause such a race
    /// before they can notice, so its report is [held](HeldRace).
    pub(crate) is_between_senders: bool,
}

/// A race whose kernels run on, because they may yet report that their ranks are out of step. It stops the
/// machine when the host has waited for its stream, or when the kernels stall.
#[derive(Clone)]
pub(crate) struct HeldRace {
    pub(crate) report: String,
    pub(crate) stream: u64,
    pub(crate) gpu: usize,
}

#[derive(Default)]
pub(crate) struct Checker {
    pub(crate) kernels: Kernels,
    pub(crate) block_barriers: BlockBarriers,
    /// By allocation.
    shadows: Numbered<Shadow>,
    /// The allocations whose shadows list copies by the host.
    copied: Vec<u64>,
    /// All that has been released into untraced memory, and may come back through any of it.
    outside: Rc<Clock>,
    /// The last addition to `outside`, until the host has been told of it.
    last_sent_outside: Option<Rc<Clock>>,
}

impl Checker {
    /// Checks and records an access, given at the unicast address of the bytes that it reaches.
    /// A strong one is a single scalar, and takes effect before any other thread runs.
    /// `repeats` tells whether a store leaves the bytes as they are.
    #[inline]
    pub(crate) fn access(
        &mut self,
        view: &mut Viewpoint,
        access: &Access,
        repeats: impl Fn() -> bool,
    ) -> Result<(), Race> {
        let (allocation, offset) = split(access.address);
        let shadow = get_or_insert(&mut self.shadows, allocation, Shadow::default);
        if let Some(copy) = shadow.copies.racing_with(view, offset, access) {
            return Err(Race {
                report: report::after_copy(access, copy),
                is_between_senders: false,
            });
        }
        let (mut cell, mut new) = (shadow.cell(offset), Record::new(view, access));
        let judge = Judge { kernels: &self.kernels, view };
        if let Some((old, missing)) = judge.find_race(cell.records(), &new)
            && !(matches!(missing, Missing::OrderOfStores) && repeats())
        {
            let is_between_senders = !old.kind.reads()
                && !new.kind.reads()
                && self.kernels[old.grid].stream != view.stream;
            return Err(Race {
                report: report::race(&judge, access, old, missing),
                is_between_senders,
            });
        }
        if access.order != Order::Weak {
            synchronize(&self.kernels, view, cell.records(), &mut new);
        }
        cell.remember(new, &Judge { kernels: &self.kernels, view });
        Ok(())
    }

    /// Follows an access to memory whose other users cannot be seen.
    pub(crate) fn untraced_access(&mut self, view: &mut Viewpoint, access: &Access) {
        if access.order == Order::Weak {
            return;
        }
        if access.kind.reads() {
            view.receive(&self.outside, Route::SameGpu, access.order);
        }
        if access.kind.writes() {
            let sent = &view.send(access.order, access.scope).near;
            if !self.last_sent_outside.as_ref().is_some_and(|last| Rc::ptr_eq(last, sent)) {
                clock::join(&mut self.outside, sent);
                self.last_sent_outside = Some(Rc::clone(sent));
            }
        }
    }

    /// Drops what is known of allocations that have been freed.
    pub(crate) fn forget_freed(&mut self, memory: &AddressSpace) {
        self.shadows.retain(|&allocation, _| memory.has(allocation));
    }
}

/// Lets a strong access take in the messages of the writes that it reads, and gives it its own.
fn synchronize<'a>(
    kernels: &Kernels,
    view: &mut Viewpoint,
    records: impl Iterator<Item = &'a Record>,
    new: &mut Record,
) {
    let mut continued = None;
    for old in records {
        let Some(message) = &old.message else { continue };
        let judge = Judge { kernels, view };
        // A finished kernel has handed on all that its messages say.
        if !old.overlaps(new) || judge.follows_kernel(old) || !judge.both_strong(old, new) {
            continue;
        }
        let (aliased, near) = (old.aliases(new), kernels[old.grid].gpu == view.gpu);
        // A release sequence runs on through updates, and through its own thread's stores.
        if new.kind.writes() && !aliased && (new.kind == Kind::Update || old.same_thread(new)) {
            continued = Some(message);
        }
        if new.kind.reads() {
            new.witness |= !judge.follows(old, aliased);
            let route = if near { Route::SameGpu } else { Route::OtherGpu };
            let clock = if near { &message.near } else { &message.far };
            view.receive(clock, if aliased { Route::Alias } else { route }, new.order);
        }
    }
    if new.kind.writes() {
        let own = view.send(new.order, new.scope);
        new.message = Some(match continued {
            Some(earlier) => Message::joined(earlier, &own),
            None => own,
        });
    }
}
