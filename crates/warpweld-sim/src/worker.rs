//! The operating-system thread that runs a machine's kernels.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use crate::exec::current::{self, with_scheduler};
use crate::exec::scheduler::Scheduler;
use crate::fault::Fault;
use crate::queue::{MachineCore, SharedState};
use crate::util::lock::lock;

/// The most steps in a row for one cluster. Long bursts let one rank get far ahead of another.
const LONGEST_BURST: u32 = 4096;
/// Ranks that are out of step notice that within this time, unless their hosts are very late.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

/// The whole life of a machine's thread.
pub(crate) fn run(core: &MachineCore) {
    current::install(|| serve(core));
}

fn serve(core: &MachineCore) {
    let seed = core.config.seed;
    with_scheduler(|scheduler| {
        scheduler.config = core.config.clone();
        scheduler.rng.seed(seed);
    });
    while await_work(core) {
        // A kernel's panic comes out through its coroutine.
        let outcome = catch_unwind(AssertUnwindSafe(|| drain(core))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(format!("a kernel panicked: {text}"))
        });
        if let Err(report) = outcome {
            // What follows a race is only its consequence.
            let report =
                with_scheduler(std::mem::take).held_race.map_or(report, |race| race.report);
            lock(&core.state).fault = Some(Fault { report, seed, stops: true });
            core.work_done.notify_all();
            return;
        }
    }
}

/// Returns false when the machine is gone.
fn await_work(core: &MachineCore) -> bool {
    let empty = |state: &mut SharedState| state.queues.is_empty() && !state.closed;
    let unwanted = |state: &mut SharedState| !state.awaited && !state.closed;
    let state = core.work_queued.wait_while(lock(&core.state), empty);
    let state = state.unwrap_or_else(PoisonError::into_inner);
    let waited = core.work_queued.wait_timeout_while(state, core.config.start_delay, unwanted);
    !waited.unwrap_or_else(PoisonError::into_inner).0.closed
}

/// Runs until nothing is queued, or until a fault.
fn drain(core: &MachineCore) -> Result<(), String> {
    let mut stall = Stall { since: Instant::now(), charged: Duration::ZERO, changes: None };
    loop {
        let mut state = lock(&core.state);
        if with_scheduler(|scheduler| scheduler.exchange(&mut state)) {
            core.work_done.notify_all();
        }
        if let Some(report) = with_scheduler(|scheduler| scheduler.fault.take()) {
            return Err(report);
        }
        if state.closed || with_scheduler(|scheduler| scheduler.is_idle()) {
            state.awaited = false;
            return Ok(());
        }
        drop(state);
        with_scheduler(|scheduler| scheduler.dispatch(current::enter));
        match with_scheduler(Scheduler::pick_cluster) {
            Some(cluster) => run_burst(cluster),
            None => with_scheduler(|scheduler| stall.pass_time(scheduler)),
        }
        if let Some(report) = with_scheduler(|scheduler| scheduler.fault.take()) {
            return Err(report);
        }
    }
}

fn run_burst(cluster: usize) {
    for _ in 0..with_scheduler(|scheduler| scheduler.rng.u32(1..=LONGEST_BURST)) {
        let picked = with_scheduler(|scheduler| {
            let thread = scheduler.pick_thread(cluster)?;
            Some((thread, scheduler.clusters[cluster].threads[thread].body.take()?))
        });
        let Some((thread, mut body)) = picked else { break };
        body.resume(());
        with_scheduler(|scheduler| {
            if body.done() {
                scheduler.exit_thread(cluster, thread);
            }
            scheduler.clusters[cluster].threads[thread].body = Some(body);
        });
    }
    with_scheduler(|scheduler| scheduler.retire_if_finished(cluster));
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
