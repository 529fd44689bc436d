//! The entry points of the race check: one for a thread's access, and one for the host's copies.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use super::barrier::BlockBarriers;
use super::boundaries::Kernels;
use super::clock::{self, Clock};
use super::host::HostOrder;
use super::host_copy::{Copies, HostCopy};
use super::kernel::Kernel;
use super::log::{FoundRaces, Parties};
use super::record::{GRANULE_BYTES, Record};
use super::report;
use super::rules::{Missing, RaceRules};
use super::shadow::Shadow;
use super::thread_clock::{Message, Route, ThreadClock};
use crate::access::{Access, Kind, Order, Scope};
use crate::memory::global::{AddressSpace, split};
use crate::util::map::{IdMap, get_or_insert};

#[derive(Default)]
pub(crate) struct Checker {
    pub(crate) kernels: Kernels,
    pub(crate) block_barriers: BlockBarriers,
    pub(crate) found: FoundRaces,
    /// The shadow memory of each allocation, by the allocation's number.
    shadows: IdMap<Shadow>,
    /// The allocations whose shadows list copies by the host.
    copied: Vec<u64>,
    /// All that has been released into untraced memory. A strong load from any untraced memory may
    /// receive it.
    untraced: Rc<Clock>,
    /// The last addition to `untraced`, until the host's clock has been updated.
    last_untraced_release: Option<Rc<Clock>>,
}

impl Checker {
    /// Checks and records an access, whose address is the unicast one of its bytes. A strong access
    /// is a single scalar, and takes effect before any other thread runs. `repeats` tells whether a
    /// store leaves the bytes as they are.
    #[inline]
    pub(crate) fn access(
        &mut self,
        thread_clock: &mut ThreadClock,
        access: &Access,
        repeats: impl Fn() -> bool,
    ) {
        let (allocation, offset) = split(access.address);
        let shadow = get_or_insert(&mut self.shadows, allocation, Shadow::default);
        let rules = RaceRules { kernels: &self.kernels, thread_clock };
        if let Some(copy) = shadow.copies.racing_with(thread_clock, offset, access) {
            let (later, earlier) = (self.kernels[thread_clock.grid], Kernel::HOST);
            let parties = Parties { later, earlier, is_provisional: false };
            self.found.add(parties, || report::after_copy(&rules, access, copy));
        }
        let (mut granule, mut new) = (shadow.granule(offset), Record::new(thread_clock, access));
        if let Some((old, missing)) = rules.find_race(granule.records(), &new)
            && !(matches!(missing, Missing::OrderOfStores) && repeats())
        {
            let (later, earlier) = (self.kernels[new.grid], self.kernels[old.grid]);
            let is_provisional =
                !old.kind.reads() && !new.kind.reads() && earlier.stream != later.stream;
            let parties = Parties { later, earlier, is_provisional };
            self.found.add(parties, || report::race(&rules, access, old, missing));
        }
        if access.order != Order::Weak {
            synchronize(&self.kernels, thread_clock, granule.records(), &mut new);
        }
        granule.remember(new, &RaceRules { kernels: &self.kernels, thread_clock });
    }

    /// Records a race within one kernel that another check has found, such as that of shared memory.
    pub(crate) fn add_race(&mut self, thread_clock: &ThreadClock, what: fmt::Arguments<'_>) {
        let kernel = self.kernels[thread_clock.grid];
        let parties = Parties { later: kernel, earlier: kernel, is_provisional: false };
        let rules = RaceRules { kernels: &self.kernels, thread_clock };
        self.found.add(parties, || format!("{}: {what}", report::running_thread(&rules)));
    }

    /// Tracks the synchronization of an access to untraced memory, whose other users this machine
    /// cannot see.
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

    /// Checks the host's new copies, or drops them if the check is not `enabled`. No kernel that
    /// was queued after those copies may have started.
    pub(crate) fn check_host_copies(&mut self, host: &mut HostOrder, enabled: bool) {
        // The host may learn of such releases from another process, or read them in host memory.
        if self.last_untraced_release.take().is_some() {
            host.clock = Arc::new(Clock::union([&*host.clock, &self.untraced]));
        }
        for (copy, clock) in host.unchecked.drain(..).filter(|_| enabled) {
            self.check_copy(copy, &clock);
        }
    }

    /// Forgets the host's copies. Call this when nothing is queued, because then no kernel can race
    /// with them.
    pub(crate) fn forget_copies(&mut self) {
        for allocation in self.copied.drain(..) {
            self.shadows.entry(allocation).and_modify(|shadow| shadow.copies = Copies::default());
        }
    }

    fn check_copy(&mut self, copy: HostCopy, clock: &Clock) {
        let ((allocation, _), range) = (split(copy.address), copy.offsets());
        let shadow = self.shadows.entry(allocation).or_default();
        if shadow.copies.list.is_empty() {
            self.copied.push(allocation);
        }
        shadow.copies.list.push(copy);
        shadow.copies.newest = copy.number;
        let thread_clock =
            ThreadClock::new(Kernel::HOST, 0, 0, &Message::to_all(Rc::new(clock.clone())));
        let rules = RaceRules { kernels: &self.kernels, thread_clock: &thread_clock };
        for (granule, records) in shadow.granules_in(range.clone()) {
            let (start, end) = (granule.max(range.start), (granule + GRANULE_BYTES).min(range.end));
            let address = copy.address + (start - range.start) as u64;
            let access = Access::new(copy.kind, address, end - start, (Order::Weak, Scope::System));
            if let Some((old, _)) = rules.find_race(records, &Record::new(&thread_clock, &access)) {
                let (later, earlier) = (Kernel::HOST, self.kernels[old.grid]);
                let parties = Parties { later, earlier, is_provisional: false };
                self.found.add(parties, || report::by_copy(&self.kernels, copy, address, old));
            }
        }
    }

    /// Drops the shadow memory of allocations that have been freed.
    pub(crate) fn forget_freed(&mut self, memory: &AddressSpace) {
        self.shadows.retain(|&allocation, _| memory.has(allocation));
    }
}

/// Synchronizes a strong access. A read receives the messages of the writes that it sees, and a
/// write gets a message of its own.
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
        // A thread that follows a kernel's end already has all that the kernel's messages contain.
        if !old.overlaps(new) || rules.follows_kernel(old) || !rules.both_strong(old, new) {
            continue;
        }
        let (aliased, same_gpu) = (old.aliases(new), kernels[old.grid].gpu == thread_clock.gpu);
        // A release sequence continues through atomic updates, and through stores by the releasing
        // thread.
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
