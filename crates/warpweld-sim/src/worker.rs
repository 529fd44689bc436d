//! The operating-system thread that runs a machine's kernels.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use crate::machine::{Board, Shared};
use crate::scheduler::Scheduler;
use crate::{Fault, lock};

/// The most steps in a row for one cluster. Long bursts let one rank get far ahead of another.
const LONGEST_BURST: u32 = 4096;
/// Ranks that are out of step notice that within this time, unless their hosts are very late.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

thread_local! {
    /// A plain pointer needs no lazy set-up, which every instruction would pay for.
    static SCHEDULER: Cell<*const RefCell<Scheduler>> = const { Cell::new(std::ptr::null()) };
}

/// Lends the scheduler. No loan lasts across a switch of coroutines.
#[inline(always)]
pub(crate) fn with<R>(action: impl FnOnce(&mut Scheduler) -> R) -> R {
    // SAFETY: it is null, or `run` has set it on this thread and has not returned.
    let scheduler = unsafe { SCHEDULER.get().as_ref() };
    action(&mut scheduler.expect("device code runs inside a kernel").borrow_mut())
}

/// The whole life of a machine's thread.
pub(crate) fn run(shared: &Shared) {
    let scheduler = RefCell::default();
    SCHEDULER.set(&raw const scheduler);
    serve(shared);
    SCHEDULER.set(std::ptr::null());
}

fn serve(shared: &Shared) {
    let seed = shared.config.seed;
    with(|scheduler| {
        scheduler.config = shared.config.clone();
        scheduler.rng.seed(seed);
    });
    while await_work(shared) {
        // A kernel's panic comes out through its coroutine.
        let outcome = catch_unwind(AssertUnwindSafe(|| drain(shared))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(format!("a kernel panicked: {text}"))
        });
        if let Err(report) = outcome {
            // What follows a race is only its consequence.
            let report = with(std::mem::take).held_race.map_or(report, |race| race.report);
            lock(&shared.board).fault = Some(Fault { report, seed, stops: true });
            shared.work_done.notify_all();
            return;
        }
    }
}

/// Returns false when the machine is gone.
fn await_work(shared: &Shared) -> bool {
    let empty = |board: &mut Board| board.queues.is_empty() && !board.closed;
    let unwanted = |board: &mut Board| !board.awaited && !board.closed;
    let board = shared.work_queued.wait_while(lock(&shared.board), empty);
    let board = board.unwrap_or_else(PoisonError::into_inner);
    let waited = shared.work_queued.wait_timeout_while(board, shared.config.start_delay, unwanted);
    !waited.unwrap_or_else(PoisonError::into_inner).0.closed
}

/// Runs until nothing is queued, or until a fault.
fn drain(shared: &Shared) -> Result<(), String> {
    let mut stall = Stall { since: Instant::now(), charged: Duration::ZERO, changes: None };
    loop {
        let mut board = lock(&shared.board);
        if with(|scheduler| scheduler.exchange(&mut board)) {
            shared.work_done.notify_all();
        }
        if let Some(report) = with(|scheduler| scheduler.fault.take()) {
            return Err(report);
        }
        if board.closed || with(|scheduler| scheduler.is_idle()) {
            board.awaited = false;
            return Ok(());
        }
        drop(board);
        with(Scheduler::dispatch);
        match with(Scheduler::pick_cluster) {
            Some(cluster) => run_burst(cluster),
            None => with(|scheduler| stall.pass_time(scheduler)),
        }
        if let Some(report) = with(|scheduler| scheduler.fault.take()) {
            return Err(report);
        }
    }
}

fn run_burst(cluster: usize) {
    for _ in 0..with(|scheduler| scheduler.rng.u32(1..=LONGEST_BURST)) {
        let picked = with(|scheduler| {
            let thread = scheduler.pick_thread(cluster)?;
            Some((thread, scheduler.clusters[cluster].threads[thread].body.take()?))
        });
        let Some((thread, mut body)) = picked else { break };
        body.resume(());
        with(|scheduler| {
            if body.done() {
                scheduler.exit_thread(cluster, thread);
            }
            scheduler.clusters[cluster].threads[thread].body = Some(body);
        });
    }
    with(|scheduler| scheduler.retire_if_finished(cluster));
}

/// A stretch of time in which threads polled and nothing else happened.
struct Stall {
    since: Instant,
    /// How much of it the device clock already shows.
    charged: Duration,
    /// The scheduler's count of changes, for as long as the stall lasts.
    changes: Option<u64>,
}

impl Stall {
    fn pass_time(&mut self, scheduler: &mut Scheduler) {
        if self.changes != Some(scheduler.changes) {
            (self.since, self.charged) = (Instant::now(), Duration::ZERO);
        }
        let patience =
            if scheduler.held_race.is_some() { LONGEST_HOLD } else { scheduler.config.patience };
        if !scheduler.anyone_polls() || self.charged > patience {
            scheduler.fault.get_or_insert(scheduler.deadlock_report());
            return;
        }
        std::thread::sleep(NAP);
        let elapsed = self.since.elapsed();
        scheduler.clock += elapsed - std::mem::replace(&mut self.charged, elapsed);
        // The clock moved, and another process may have written.
        scheduler.changes += 1;
        self.changes = Some(scheduler.changes);
    }
}
