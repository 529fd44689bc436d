//! Carries races from the worker thread, which finds them, to the host's waits, which return them.
//!
//! One missing barrier makes thousands of accesses race. So all races between the same two kernels, or
//! within one kernel, count as one race, and that race is returned once.

use rustc_hash::FxHashSet;

use super::kernel::{COPY_STREAM, Kernel};

/// The two parties to a race.
#[derive(Clone, Copy)]
pub(super) struct Parties {
    /// The kernel that made the second access.
    pub(super) later: Kernel,
    pub(super) earlier: Kernel,
    /// Whether both accesses are stores, from different streams. Ranks that make different calls cause such
    /// a race before they can notice, and their own error says more. So their kernels can still withdraw it.
    pub(super) is_provisional: bool,
}

impl Parties {
    /// The two launches' numbers, whichever of them came first.
    fn key(&self) -> [u32; 2] {
        let (first, second) = (self.later.grid, self.earlier.grid);
        [first.min(second), first.max(second)]
    }

    /// Whether a wait for the kernels that `is_awaited` accepts must return this race.
    fn is_due(&self, is_awaited: impl Fn(&Kernel) -> bool) -> bool {
        let is_due = |kernel: &Kernel| kernel.stream == COPY_STREAM || is_awaited(kernel);
        is_due(&self.later) || !self.is_provisional && is_due(&self.earlier)
    }
}

struct Race {
    parties: Parties,
    report: String,
}

/// The worker thread's side: the races that it has found.
#[derive(Default)]
pub(crate) struct FoundRaces {
    /// The races that have not yet been moved to the [`RaceLog`].
    new: Vec<Race>,
    /// The key of every race so far, and whether that race was provisional.
    known: FxHashSet<([u32; 2], bool)>,
}

impl FoundRaces {
    /// Adds a race, unless the same parties have raced before.
    #[cold]
    pub(super) fn add(&mut self, parties: Parties, report: impl FnOnce() -> String) {
        if self.known.insert((parties.key(), parties.is_provisional)) {
            self.new.push(Race { parties, report: report() });
        }
    }
}

/// The host's side: the races that no wait has returned yet.
#[derive(Default)]
pub(crate) struct RaceLog {
    /// The races in the order in which they were found.
    unreported: Vec<Race>,
    /// The keys of the races that a wait has dealt with. One of the two kernels may still be running.
    reported: FxHashSet<[u32; 2]>,
}

impl RaceLog {
    /// Takes over the worker's new races.
    pub(crate) fn append(&mut self, found: &mut FoundRaces) {
        let is_new = |race: &Race| !self.reported.contains(&race.parties.key());
        self.unreported.extend(found.new.drain(..).filter(is_new));
    }

    pub(crate) fn withdraw_provisional(&mut self) {
        self.unreported.retain(|race| !race.parties.is_provisional);
    }

    /// The report of the first race that no wait has returned.
    pub(crate) fn first(&self) -> Option<&str> {
        self.unreported.first().map(|race| race.report.as_str())
    }

    /// Removes the races of the kernels that a wait has covered, and returns the first one's report.
    /// The others are most often its consequences.
    pub(crate) fn take(&mut self, is_awaited: impl Fn(&Kernel) -> bool) -> Option<String> {
        let is_due = |race: &mut Race| race.parties.is_due(&is_awaited);
        let due: Vec<_> = self.unreported.extract_if(.., is_due).collect();
        self.reported.extend(due.iter().map(|race| race.parties.key()));
        self.unreported.retain(|race| !self.reported.contains(&race.parties.key()));
        due.into_iter().next().map(|race| race.report)
    }
}
