//! The running GPU thread's access to its scheduler, and the ways in which it yields.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use corosensei::Yielder;

use super::cluster::Status;
use super::scheduler::Scheduler;
use crate::traffic::RoundTrips;

thread_local! {
    /// A plain pointer needs no lazy set-up, which every instruction would pay for.
    static SCHEDULER: Cell<*const RefCell<Scheduler>> = const { Cell::new(std::ptr::null()) };
}

/// Gives this OS thread a new scheduler for as long as `work` runs.
pub(crate) fn install(work: impl FnOnce()) {
    let scheduler = RefCell::default();
    SCHEDULER.set(&raw const scheduler);
    work();
    SCHEDULER.set(std::ptr::null());
}

/// Lends the scheduler. No loan lasts across a switch of coroutines.
#[inline(always)]
pub(crate) fn with_scheduler<R>(action: impl FnOnce(&mut Scheduler) -> R) -> R {
    // SAFETY: it is null, or `run` has set it on this thread and has not returned.
    let scheduler = unsafe { SCHEDULER.get().as_ref() };
    action(&mut scheduler.expect("device code runs inside a kernel").borrow_mut())
}

pub(crate) fn enter(yielder: &Yielder<(), ()>, body: Arc<dyn Fn() + Send + Sync>) {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].yielder = yielder;
        cluster.threads[thread].trips =
            RoundTrips::after(scheduler.traffic[cluster.gpu].round_trips);
    });
    body();
}

#[inline(always)]
pub(crate) fn with_current<R>(action: impl FnOnce(&mut Scheduler, usize, usize) -> R) -> R {
    with_scheduler(|scheduler| {
        let (index, thread) = scheduler.current.expect("device code runs inside a kernel");
        action(scheduler, index, thread)
    })
}

/// Hands control to the scheduler. The caller has arranged to be made ready again.
pub(crate) fn suspend() {
    let yielder =
        with_current(|scheduler, index, thread| scheduler.clusters[index].threads[thread].yielder);
    // SAFETY: `enter` stored this thread's own yielder, which lives as long as its body runs.
    unsafe { &*yielder }.suspend(());
}

/// Lets other threads run first, once in so many calls.
#[inline]
pub(crate) fn maybe_yield(once_in: u8) {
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

pub(crate) fn park(status: Status) {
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
