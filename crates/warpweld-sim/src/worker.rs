//! The OS thread that runs a machine's kernels.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use crate::exec::current::{self, with_scheduler};
use crate::exec::scheduler::Scheduler;
use crate::fault::{Fault, Severity};
use crate::queue::{MachineCore, SharedState};
use crate::util::lock::lock;

/// The most coroutine switches in a row within one cluster. Long bursts let one rank get far ahead
/// of another.
const LONGEST_BURST: u32 = 4096;
/// The deadlock timeout while a race is unreported. The race may have lost the value that the threads poll for,
/// and then no wait would end to return it. Ranks that are out of step withdraw their race within this time,
/// unless their hosts are very late.
const TIMEOUT_AFTER_RACE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

/// Runs the machine's kernels until the machine is dropped or stops.
pub(crate) fn run(core: &MachineCore) {
    current::install(|| serve(core));
}

fn serve(core: &MachineCore) {
    with_scheduler(|scheduler| {
        scheduler.config = core.config.clone();
        scheduler.rng.seed(core.config.seed);
    });
    while await_work(core) {
        // A kernel's panic comes out through its coroutine.
        let outcome = catch_unwind(AssertUnwindSafe(|| drain(core))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Err(format!("a kernel panicked: {text}"))
        });
        if let Err(report) = outcome {
            return stop(core, report);
        }
    }
}

/// Stops the machine for good, and wakes every host thread that waits for it.
fn stop(core: &MachineCore, mut report: String) {
    let mut scheduler = with_scheduler(std::mem::take);
    let mut state = lock(&core.state);
    scheduler.publish_races(&mut state.races);
    if let Some(race) = state.races.first() {
        report = format!("{}\nan earlier race may be the cause: {race}", report.trim_end());
    }
    state.fault = Some(Fault { report, seed: core.config.seed, severity: Severity::Sticky });
    core.work_done.notify_all();
}

/// Sleeps until queued work should start. Returns false if the machine has been dropped.
fn await_work(core: &MachineCore) -> bool {
    let empty = |state: &mut SharedState| state.queues.is_empty() && !state.closed;
    let unwanted = |state: &mut SharedState| !state.awaited && !state.closed;
    let state = core.work_queued.wait_while(lock(&core.state), empty);
    let state = state.unwrap_or_else(PoisonError::into_inner);
    let waited = core.work_queued.wait_timeout_while(state, core.config.start_delay, unwanted);
    !waited.unwrap_or_else(PoisonError::into_inner).0.closed
}

/// Runs kernels until nothing is queued, or until a sticky fault.
fn drain(core: &MachineCore) -> Result<(), String> {
    let mut stall = Stall { since: Instant::now(), charged: Duration::ZERO, changes: None };
    loop {
        let mut state = lock(&core.state);
        if with_scheduler(|scheduler| scheduler.exchange(&mut state)) {
            core.work_done.notify_all();
        }
        if state.closed || with_scheduler(|scheduler| scheduler.is_idle()) {
            state.awaited = false;
            return Ok(());
        }
        let has_race = state.races.first().is_some();
        drop(state);
        with_scheduler(|scheduler| scheduler.dispatch(current::enter));
        match with_scheduler(Scheduler::pick_cluster) {
            Some(cluster) => run_burst(cluster),
            None => with_scheduler(|scheduler| stall.pass_time(scheduler, has_race)),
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

/// A period in which threads only polled, and nothing else happened.
struct Stall {
    since: Instant,
    /// The part of the period that has been added to the device clock.
    charged: Duration,
    /// The value of `Scheduler::changes` after the last tick. Any other value means that the stall
    /// has ended.
    changes: Option<u64>,
}

impl Stall {
    fn pass_time(&mut self, scheduler: &mut Scheduler, has_race: bool) {
        if self.changes != Some(scheduler.changes) {
            (self.since, self.charged) = (Instant::now(), Duration::ZERO);
        }
        let timeout = if has_race { TIMEOUT_AFTER_RACE } else { scheduler.config.deadlock_timeout };
        if !scheduler.anyone_polls() || self.charged > timeout {
            scheduler.fault.get_or_insert(scheduler.deadlock_report());
            return;
        }
        std::thread::sleep(NAP);
        let elapsed = self.since.elapsed();
        scheduler.clock += elapsed - std::mem::replace(&mut self.charged, elapsed);
        // Threads should poll again, because the clock has moved and another process may have
        // written.
        scheduler.changes += 1;
        self.changes = Some(scheduler.changes);
    }
}
