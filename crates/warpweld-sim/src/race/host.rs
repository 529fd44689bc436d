//! The host's part in the order: what it has waited for, and its copies.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::clock::Clock;
use super::host_copy::HostCopy;
use super::kernel::COPY_STREAM;
use crate::access::Kind;

/// All host threads as one, because the simulator cannot see how they order each other.
#[derive(Default)]
pub(crate) struct HostOrder {
    /// What work that is queued now is ordered after.
    pub(crate) clock: Arc<Clock>,
    /// By stream, its GPU and the end of its last kernel or wait, if nobody has waited for that.
    unawaited: BTreeMap<u64, (usize, Clock)>,
    /// Copies that the checker has yet to see, each with the host's clock at the time.
    pub(super) unchecked: Vec<(HostCopy, Arc<Clock>)>,
}

impl HostOrder {
    pub(crate) fn stream_reached(&mut self, stream: u64, gpu: usize, end: Clock) {
        self.unawaited.insert(stream, (gpu, end));
    }

    /// Orders the host after the streams that `awaited` accepts by their number and GPU. Returns the clock of
    /// those streams' ends.
    pub(crate) fn has_waited(&mut self, awaited: impl Fn(u64, usize) -> bool) -> Clock {
        let ended = self.unawaited.extract_if(.., |&id, &mut (gpu, _)| awaited(id, gpu));
        let ends: Vec<_> = ended.map(|(_, (_, end))| end).collect();
        let end = Clock::union(&ends);
        if !ends.is_empty() {
            self.follow(end.clone());
        }
        end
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
