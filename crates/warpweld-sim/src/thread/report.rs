//! Reports of faults and races, which name the running thread.

use std::fmt;

use crate::exec::current::{suspend, with_current, with_scheduler};

/// Turns off the machine's race check on global memory, and withdraws the races between two streams' stores.
///
/// A kernel calls this when it has found that its ranks are out of step, or when its wait for one has timed out.
pub fn stop_race_check() {
    with_scheduler(|scheduler| scheduler.config.checks_races = false);
}

/// Reports what a GPU would fault on, and stops the machine.
#[cold]
pub fn fault(what: fmt::Arguments<'_>) -> ! {
    with_current(|scheduler, index, thread| {
        let cluster = &scheduler.clusters[index];
        let (block, thread) = cluster.block_and_thread(thread);
        scheduler.fault =
            Some(format!("{}, thread {thread}: {what}", cluster.describe_block(block)));
    });
    loop {
        suspend();
    }
}

/// Reports missing synchronization within the kernel. The thread runs on, as it would on a GPU.
#[cold]
pub fn race(what: fmt::Arguments<'_>) {
    with_current(|scheduler, index, thread| {
        scheduler.races.add_race(&scheduler.clusters[index].threads[thread].thread_clock, what);
    });
}
