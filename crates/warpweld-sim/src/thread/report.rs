//! Reports of faults and races, which name the running thread.

use crate::exec::cluster::Cluster;
use crate::exec::current::{suspend, with_current, with_scheduler};
use crate::race::checker::HeldRace;

/// Ends the machine's check for races, and forgets a held one.
///
/// A kernel calls this when it has found that its ranks are out of step, or has given up on one.
pub fn stop_race_check() {
    with_scheduler(|scheduler| {
        (scheduler.config.checks_races, scheduler.held_race) = (false, None)
    });
}

/// Stops the machine with a report that names the running thread.
#[cold]
pub fn fault(what: std::fmt::Arguments<'_>) -> ! {
    let report = from_this_thread(what);
    with_scheduler(|scheduler| scheduler.fault = Some(report));
    loop {
        suspend();
    }
}

#[cold]
pub(super) fn hold(race: &str) {
    let report = from_this_thread(format_args!("{race}"));
    with_current(|scheduler, index, _| {
        let Cluster { stream, gpu, .. } = scheduler.clusters[index];
        scheduler.held_race.get_or_insert(HeldRace { report, stream, gpu });
    });
}

fn from_this_thread(what: std::fmt::Arguments<'_>) -> String {
    with_current(|scheduler, index, thread| {
        let cluster = &scheduler.clusters[index];
        let (block, thread) = cluster.block_and_thread(thread);
        format!("{}, thread {thread}: {what}", cluster.describe_block(block))
    })
}
