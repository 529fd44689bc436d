//! The entry points of the race check: one for a thread's access, and one for the host's copies.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::barrier::BlockBarriers;
use super::boundaries::Kernels;
use super::clock::{self, Clock};
use super::host::HostOrder;
use super::host_copy::{COPY_STREAM, Copies, HostCopy};
use super::kernel::Kernel;
use super::record::{GRANULE_BYTES, Record};
use super::report;
use super::rules::{Missing, RaceRules};
use super::shadow::Shadow;
use super::thread_clock::{Message, Route, ThreadClock};
use crate::access::{Access, Kind, Order, Scope};
use crate::memory::global::{AddressSpace, split};
use crate::util::map::get_or_insert;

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
    shadows: FxHashMap<u64, Shadow>,
    /// The allocations whose shadows list copies by the host.
    copied: Vec<u64>,
    /// All that has been released into untraced memory, and may come back through any of it.
    untraced: Rc<Clock>,
    /// The last addition to `untraced`, until the host has been told of it.
    last_untraced_release: Option<Rc<Clock>>,
}

impl Checker {
    /// Checks and records an access, given at the unicast address of the bytes that it reaches.
    /// A strong one is a single scalar, and takes effect before any other thread runs.
    /// `repeats` tells whether a store leaves the bytes as they are.
    #[inline]
    pub(crate) fn access(
        &mut self,
        thread_clock: &mut ThreadClock,
        access: &Access,
        repeats: impl Fn() -> bool,
    ) -> Result<(), Race> {
        let (allocation, offset) = split(access.address);
        let shadow = get_or_insert(&mut self.shadows, allocation, Shadow::default);
        if let Some(copy) = shadow.copies.racing_with(thread_clock, offset, access) {
            return Err(Race {
                report: report::after_copy(access, copy),
                is_between_senders: false,
            });
        }
        let (mut granule, mut new) = (shadow.granule(offset), Record::new(thread_clock, access));
        let rules = RaceRules { kernels: &self.kernels, thread_clock };
        if let Some((old, missing)) = rules.find_race(granule.records(), &new)
            && !(matches!(missing, Missing::OrderOfStores) && repeats())
        {
            let is_between_senders = !old.kind.reads()
                && !new.kind.reads()
                && self.kernels[old.grid].stream != thread_clock.stream;
            return Err(Race {
                report: report::race(&rules, access, old, missing),
                is_between_senders,
            });
        }
        if access.order != Order::Weak {
            synchronize(&self.kernels, thread_clock, granule.records(), &mut new);
        }
        granule.remember(new, &RaceRules { kernels: &self.kernels, thread_clock });
        Ok(())
    }

    /// Follows an access to memory whose other users cannot be seen.
    pub(crate) fn untraced_access(&mut self, thread_clock: &mut ThreadClock, access: &Access) {
        if access.order == Order::Weak {
            return;
        }
        if access.kind.reads() {
            thread_clock.receive(&self.untraced, Route::SameGpu, access.order);
        }
        if access.kind.writes() {
            let sent = &thread_clock.send(access.order, access.scope).same_gpu;
            if !self.last_untraced_release.as_ref().is_some_and(|last| Rc::ptr_eq(last, sent)) {
                clock::join(&mut self.untraced, sent);
                self.last_untraced_release = Some(Rc::clone(sent));
            }
        }
    }

    /// Checks the host's new copies. No kernel that was queued after them may have started.
    pub(crate) fn check_host_copies(&mut self, host: &mut HostOrder) -> Result<(), String> {
        // The host may hear of these from another process, or read them in its own memory.
        if self.last_untraced_release.take().is_some() {
            host.clock = Arc::new(Clock::union([&*host.clock, &self.untraced]));
        }
        host.unchecked.drain(..).try_for_each(|(copy, clock)| self.check_copy(copy, &clock))
    }

    /// Nothing is queued, so no kernel can run into a copy that has been made.
    pub(crate) fn forget_copies(&mut self) {
        for allocation in self.copied.drain(..) {
            self.shadows.entry(allocation).and_modify(|shadow| shadow.copies = Copies::default());
        }
    }

    fn check_copy(&mut self, copy: HostCopy, clock: &Clock) -> Result<(), String> {
        let ((allocation, _), range) = (split(copy.address), copy.offsets());
        let shadow = self.shadows.entry(allocation).or_default();
        if shadow.copies.list.is_empty() {
            self.copied.push(allocation);
        }
        shadow.copies.list.push(copy);
        shadow.copies.newest = copy.number;
        let host = Kernel { name: "the host", gpu: usize::MAX, stream: COPY_STREAM };
        let thread_clock =
            ThreadClock::new(host, 0, 0, 0, &Message::to_all(Rc::new(clock.clone())));
        let rules = RaceRules { kernels: &self.kernels, thread_clock: &thread_clock };
        for (granule, records) in shadow.granules_in(range.clone()) {
            let (start, end) = (granule.max(range.start), (granule + GRANULE_BYTES).min(range.end));
            let address = copy.address + (start - range.start) as u64;
            let access = Access::new(copy.kind, address, end - start, (Order::Weak, Scope::System));
            if let Some((old, _)) = rules.find_race(records, &Record::new(&thread_clock, &access)) {
                return Err(report::by_copy(&self.kernels, copy, address, old));
            }
        }
        Ok(())
    }

    /// Drops what is known of allocations that have been freed.
    pub(crate) fn forget_freed(&mut self, memory: &AddressSpace) {
        self.shadows.retain(|&allocation, _| memory.has(allocation));
    }
}

/// Lets a strong access take in the messages of the writes that it reads, and gives it its own.
fn synchronize<'a>(
    kernels: &Kernels,
    thread_clock: &mut ThreadClock,
    records: impl Iterator<Item = &'a Record>,
    new: &mut Record,
) {
    let mut continued = None;
    for old in records {
        let Some(message) = &old.message else { continue };
        let rules = RaceRules { kernels, thread_clock };
        // A finished kernel has handed on all that its messages say.
        if !old.overlaps(new) || rules.follows_kernel(old) || !rules.both_strong(old, new) {
            continue;
        }
        let (aliased, same_gpu) = (old.aliases(new), kernels[old.grid].gpu == thread_clock.gpu);
        // A release sequence runs on through updates, and through its own thread's stores.
        if new.kind.writes() && !aliased && (new.kind == Kind::Update || old.same_thread(new)) {
            continued = Some(message);
        }
        if new.kind.reads() {
            new.witness |= !rules.follows(old, aliased);
            let route = if same_gpu { Route::SameGpu } else { Route::OtherGpu };
            let clock = if same_gpu { &message.same_gpu } else { &message.other_gpus };
            thread_clock.receive(clock, if aliased { Route::Alias } else { route }, new.order);
        }
    }
    if new.kind.writes() {
        let own = thread_clock.send(new.order, new.scope);
        new.message = Some(match continued {
            Some(earlier) => Message::joined(earlier, &own),
            None => own,
        });
    }
}
