//! The running GPU thread's access to its scheduler, and the ways in which it yields.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use corosensei::Yielder;

use super::cluster::Status;
use super::scheduler::Scheduler;
use crate::traffic::RoundTrips;

thread_local! {
    /// This is a plain pointer because that needs no lazy initialisation, which every instruction
    /// would pay for.
    static SCHEDULER: Cell<*const RefCell<Scheduler>> = const { Cell::new(std::ptr::null()) };
}

/// Gives this OS thread a new scheduler for as long as `work` runs.
pub(crate) fn install(work: impl FnOnce()) {
    let scheduler = RefCell::default();
    SCHEDULER.set(&raw const scheduler);
    work();
    SCHEDULER.set(std::ptr::null());
}

/// Lends the scheduler to `action`, which must not switch coroutines.
#[inline(always)]
pub(crate) fn with_scheduler<R>(action: impl FnOnce(&mut Scheduler) -> R) -> R {
    // SAFETY: the pointer is null, or `install` has set it on this thread and still owns the
    // scheduler.
    let scheduler = unsafe { SCHEDULER.get().as_ref() };
    action(&mut scheduler.expect("device code runs inside a kernel").borrow_mut())
}

/// Starts a GPU thread on its own stack.
pub(crate) fn enter(yielder: &Yielder<(), ()>, body: Arc<dyn Fn() + Send + Sync>) {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].yielder = yielder;
        cluster.threads[thread].trips =
            RoundTrips::after(scheduler.traffic[cluster.gpu].round_trips);
    });
    body();
}

/// Lends the scheduler to `action`, with the indices of the running cluster and of the running
/// thread within that cluster.
#[inline(always)]
pub(crate) fn with_current<R>(action: impl FnOnce(&mut Scheduler, usize, usize) -> R) -> R {
    with_scheduler(|scheduler| {
        let (index, thread) = scheduler.current.expect("device code runs inside a kernel");
        action(scheduler, index, thread)
    })
}

/// Hands control to the scheduler. The caller must have arranged for the thread to be woken.
pub(crate) fn suspend() {
    let yielder =
        with_current(|scheduler, index, thread| scheduler.clusters[index].threads[thread].yielder);
    // SAFETY: `enter` stored this thread's own yielder, which lives as long as its body runs.
    unsafe { &*yielder }.suspend(());
}

/// Lets other threads run first, with a probability of one in `once_in`.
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

/// Suspends the thread until something has changed that could end its wait.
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
