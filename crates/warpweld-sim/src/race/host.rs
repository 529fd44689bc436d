//! The host's part in the happens-before order: what it has waited for, and which copies it has
//! made.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::clock::Clock;
use super::host_copy::HostCopy;
use super::kernel::COPY_STREAM;
use crate::access::Kind;

/// Treats all host threads as one, because the simulator cannot see how they synchronize with each
/// other.
#[derive(Default)]
pub(crate) struct HostOrder {
    /// The host's clock. Work that is queued now is ordered after it.
    pub(crate) clock: Arc<Clock>,
    /// For each stream that the host has not waited for, its GPU and the clock after its last
    /// kernel or wait.
    unawaited: BTreeMap<u64, (usize, Clock)>,
    /// The copies that the checker has yet to see, each with the host's clock at the time.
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

    /// Orders the host after the work whose clock is `end`.
    pub(crate) fn follow(&mut self, mut end: Clock) {
        end.fence_aliases();
        self.clock = Arc::new(Clock::union([&*self.clock, &end]));
    }

    /// Notes that the host loads or stores these bytes now. `busy` says whether any work is queued.
    pub(crate) fn copies(&mut self, kind: Kind, address: u64, bytes: usize, busy: bool) {
        // With no work queued or unawaited, every kernel is ordered before or after the copy.
        if bytes > 0 && (busy || !self.unawaited.is_empty()) {
            let number = self.clock.finished(COPY_STREAM) + 1;
            Arc::make_mut(&mut self.clock).finish(COPY_STREAM, number);
            let copy = HostCopy { number, kind, address, bytes };
            self.unchecked.push((copy, Arc::clone(&self.clock)));
        }
    }
}
