//! What a simulated thread can do. Instruction models are written with these.
//!
//! # Panics
//! Every function here panics when it is called from outside a simulated kernel.

mod access;
mod meet;
mod multicast;
mod scalar;
mod shared;

pub use access::{fence, load, load_words, store, store_words, update};
pub use meet::{
    block_barrier, cluster_arrive, cluster_wait, release_dependents, wait_for_predecessor,
    warp_exchange,
};
pub use multicast::{multicast_reduce, multicast_store};
pub use shared::{cells, mbarrier, shared};

use std::sync::Arc;
use std::time::Duration;

use corosensei::Yielder;

use crate::cluster::{Cluster, Status};
use crate::races::HeldRace;
use crate::scheduler::Scheduler;
use crate::trips::Trips;
use crate::{Origin, worker};

/// Where a thread stands in its launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Position {
    /// Its index in its block.
    pub thread: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Its block's index in the grid.
    pub block: u32,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// The architecture of the launch: 80 for `sm_80`.
    pub sm: u32,
    /// Whether that is the variant for one chip alone, such as `sm_90a`.
    pub specific: bool,
}

/// Where the running thread stands.
#[inline]
pub fn position() -> Position {
    with_current(|scheduler, index, thread| {
        let cluster = &scheduler.clusters[index];
        let (launch, Origin { block, thread, .. }) = (&cluster.launch, cluster.origin(thread));
        Position {
            thread,
            threads: launch.threads,
            block,
            blocks: launch.blocks,
            cluster: launch.cluster,
            sm: launch.sm,
            specific: launch.specific,
        }
    })
}

/// The device clock: the time for which every thread of the machine has been waiting.
pub fn clock() -> Duration {
    with_current(|scheduler, _, _| scheduler.clock)
}

/// Ends one fruitless turn of a spin loop. Returns once memory or the clock may have changed.
pub fn poll() {
    park(Status::Polls);
}

/// Ends the machine's check for races, and forgets a held one.
///
/// A kernel calls this when it has found that its ranks are out of step, or has given up on one.
pub fn stop_race_check() {
    worker::with(|scheduler| (scheduler.config.checks_races, scheduler.held_race) = (false, None));
}

/// Stops the machine with a report that names the running thread.
#[cold]
pub fn fault(what: std::fmt::Arguments<'_>) -> ! {
    let report = from_this_thread(what);
    worker::with(|scheduler| scheduler.fault = Some(report));
    loop {
        suspend();
    }
}

#[cold]
fn hold(race: &str) {
    let report = from_this_thread(format_args!("{race}"));
    with_current(|scheduler, index, _| {
        let Cluster { stream, gpu, .. } = scheduler.clusters[index];
        scheduler.held_race.get_or_insert(HeldRace { report, stream, gpu });
    });
}

fn from_this_thread(what: std::fmt::Arguments<'_>) -> String {
    with_current(|scheduler, index, thread| {
        let cluster = &scheduler.clusters[index];
        let (block, thread) = cluster.place(thread);
        format!("{}, thread {thread}: {what}", cluster.name_block(block))
    })
}

pub(crate) fn enter(yielder: &Yielder<(), ()>, body: Arc<dyn Fn() + Send + Sync>) {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].yielder = yielder;
        cluster.threads[thread].trips = Trips::after(scheduler.traffic[cluster.gpu].round_trips);
    });
    body();
}

#[inline(always)]
fn with_current<R>(action: impl FnOnce(&mut Scheduler, usize, usize) -> R) -> R {
    worker::with(|scheduler| {
        let (index, thread) = scheduler.current.expect("device code runs inside a kernel");
        action(scheduler, index, thread)
    })
}

/// Hands control to the scheduler. The caller has arranged to be made ready again.
fn suspend() {
    let yielder =
        with_current(|scheduler, index, thread| scheduler.clusters[index].threads[thread].yielder);
    // SAFETY: `enter` stored this thread's own yielder, which lives as long as its body runs.
    unsafe { &*yielder }.suspend(());
}

/// Lets other threads run first, once in so many calls.
#[inline]
fn maybe_yield(once_in: u8) {
    let yields = with_current(|scheduler, index, thread| {
        let yields = scheduler.rng.u8(..once_in) == 0;
        if yields {
            scheduler.clusters[index].ready.threads.push(thread);
        }
        yields
    });
    if yields {
        suspend();
    }
}

fn park(status: Status) {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].status = status;
        cluster.polled_at = cluster.polled_at.min(cluster.threads[thread].changes_seen);
        cluster.polling.push(thread);
    });
    suspend();
    with_current(|scheduler, index, thread| {
        scheduler.clusters[index].threads[thread].changes_seen = scheduler.changes;
    });
}
