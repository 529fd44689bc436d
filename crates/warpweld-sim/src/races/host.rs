//! The host's part in the order: what it has waited for, and its copies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::clock::Clock;
use super::kernel::Kernel;
use super::record::Record;
use super::rules::Judge;
use super::shadow::CELL_BYTES;
use super::viewpoint::{Message, Viewpoint};
use super::{Checker, report};
use crate::memory::split;
use crate::{Access, Kind, Order, Scope};

/// In a clock, copies count as the kernels of this stream, which no GPU has.
const COPY_STREAM: u32 = 0;

/// All host threads as one, because the simulator cannot see how they order each other.
#[derive(Default)]
pub(crate) struct Host {
    /// What work that is queued now is ordered after.
    pub(crate) clock: Arc<Clock>,
    /// By stream, its GPU and the end of its last kernel or wait, if nobody has waited for that.
    unawaited: BTreeMap<u64, (usize, Clock)>,
    /// Copies that the checker has yet to see, each with the host's clock at the time.
    unchecked: Vec<(HostCopy, Arc<Clock>)>,
}

#[derive(Clone, Copy)]
pub(super) struct HostCopy {
    number: u32,
    pub(super) kind: Kind,
    pub(super) address: u64,
    pub(super) bytes: usize,
}

impl HostCopy {
    fn offsets(&self) -> Range<usize> {
        let (_, start) = split(self.address);
        start..start + self.bytes
    }
}

/// An allocation's copies that kernels which were queued earlier may yet run into, oldest first.
#[derive(Default)]
pub(super) struct Copies {
    list: Vec<HostCopy>,
    /// The last one's number, which spares most accesses a look at the list.
    newest: u32,
}

impl Copies {
    #[inline]
    pub(super) fn racing_with(
        &self,
        view: &Viewpoint,
        at: usize,
        access: &Access,
    ) -> Option<HostCopy> {
        if view.follows_end_of(COPY_STREAM, self.newest) {
            return None;
        }
        let newest_first = self.list.iter().rev().copied();
        newest_first.take_while(|copy| !view.follows_end_of(COPY_STREAM, copy.number)).find(
            |copy| {
                let Range { start, end } = copy.offsets();
                (copy.kind.writes() || access.kind.writes())
                    && start < at + access.bytes
                    && at < end
            },
        )
    }
}

impl Host {
    pub(crate) fn stream_reached(&mut self, stream: u64, gpu: usize, end: Clock) {
        self.unawaited.insert(stream, (gpu, end));
    }

    /// The host has waited for the streams that `awaited` picks by their number and GPU.
    pub(crate) fn has_waited(&mut self, awaited: impl Fn(u64, usize) -> bool) {
        let ended = self.unawaited.extract_if(.., |&id, &mut (gpu, _)| awaited(id, gpu));
        for (_, (_, end)) in ended.collect::<Vec<_>>() {
            self.follow(end);
        }
    }

    /// The host has waited for the end of some work.
    pub(crate) fn follow(&mut self, mut end: Clock) {
        end.fence_aliases();
        self.clock = Arc::new(Clock::union([&*self.clock, &end]));
    }

    /// The host loads or stores these bytes now. `busy` says whether any work is queued.
    pub(crate) fn copies(&mut self, kind: Kind, address: u64, bytes: usize, busy: bool) {
        // Otherwise every kernel is either behind the copy or will be queued after it.
        if bytes > 0 && (busy || !self.unawaited.is_empty()) {
            let number = self.clock.finished(COPY_STREAM) + 1;
            Arc::make_mut(&mut self.clock).finish(COPY_STREAM, number);
            let copy = HostCopy { number, kind, address, bytes };
            self.unchecked.push((copy, Arc::clone(&self.clock)));
        }
    }
}

impl Checker {
    /// Checks the host's new copies. No kernel that was queued after them may have started.
    pub(crate) fn catch_up(&mut self, host: &mut Host) -> Result<(), String> {
        // The host may hear of these from another process, or read them in its own memory.
        if self.last_sent_outside.take().is_some() {
            host.clock = Arc::new(Clock::union([&*host.clock, &self.outside]));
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
        let view = Viewpoint::new(host, 0, 0, 0, &Message::to_all(Rc::new(clock.clone())));
        let judge = Judge { kernels: &self.kernels, view: &view };
        for (cell, records) in shadow.cells_in(range.clone()) {
            let (start, end) = (cell.max(range.start), (cell + CELL_BYTES).min(range.end));
            let address = copy.address + (start - range.start) as u64;
            let access = Access::new(copy.kind, address, end - start, (Order::Weak, Scope::System));
            if let Some((old, _)) = judge.find_race(records, &Record::new(&view, &access)) {
                return Err(report::by_copy(&self.kernels, copy, address, old));
            }
        }
        Ok(())
    }
}
