//! The machine: it owns the worker thread, and implements the host's waits.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::fault::{Fault, Severity};
use crate::launch::Config;
use crate::queue::{MachineCore, SharedState};
use crate::race::clock::Clock;
use crate::race::kernel::Kernel;
use crate::util::lock::lock;
use crate::worker;

/// Ends the worker when the last handle to the machine goes.
struct Owner(Arc<MachineCore>);

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.0.state).closed = true;
        self.0.work_queued.notify_one();
    }
}

/// Simulated GPUs with one address space and one scheduler. Clones are the same machine.
#[derive(Clone)]
pub struct Machine(Arc<Owner>);

impl Machine {
    /// Makes a machine with no GPUs yet. The machine runs kernels on an OS thread of its own.
    pub fn new(config: Config) -> io::Result<Self> {
        let core = Arc::new(MachineCore {
            config,
            state: Mutex::default(),
            work_queued: Condvar::new(),
            work_done: Condvar::new(),
        });
        let owner = Owner(Arc::clone(&core));
        std::thread::Builder::new()
            .name("warpweld-sim".into())
            .spawn(move || worker::run(&core))?;
        Ok(Self(Arc::new(owner)))
    }

    /// The configuration that the machine was made with.
    pub fn config(&self) -> &Config {
        &self.core().config
    }

    pub(crate) fn core(&self) -> &MachineCore {
        &self.0.0
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, SharedState> {
        lock(&self.core().state)
    }

    /// Waits for the streams that `awaited` accepts by their number and GPU, and returns a sticky fault or a
    /// race of the work that it has waited for.
    pub(crate) fn synchronize(&self, awaited: impl Fn(u64, usize) -> bool) -> Result<(), Fault> {
        let (mut state, end) = self.wait_for_streams(&awaited);
        self.outcome(&mut state, |kernel| {
            awaited(kernel.stream.into(), kernel.gpu) || end.follows(kernel)
        })
    }

    /// Waits for the streams that `awaited` accepts. Also returns the clock of those streams' ends.
    pub(crate) fn wait_for_streams(
        &self,
        awaited: impl Fn(u64, usize) -> bool,
    ) -> (MutexGuard<'_, SharedState>, Clock) {
        let busy =
            |state: &SharedState| state.queues.iter().any(|(&id, queue)| awaited(id, queue.gpu));
        let mut state = self.wait_while(busy);
        let end = state.host.has_waited(awaited);
        (state, end)
    }

    /// The result of a wait: the sticky fault if there is one, and else a race of the awaited kernels.
    pub(crate) fn outcome(
        &self,
        state: &mut SharedState,
        is_awaited: impl Fn(&Kernel) -> bool,
    ) -> Result<(), Fault> {
        state.check()?;
        let race = |report| Fault { report, seed: self.config().seed, severity: Severity::Race };
        state.races.take(is_awaited).map(race).map_or(Ok(()), Err)
    }

    /// Lets queued work run for as long as `busy` holds, or until the machine stops.
    pub(crate) fn wait_while(
        &self,
        busy: impl Fn(&SharedState) -> bool,
    ) -> MutexGuard<'_, SharedState> {
        let mut state = self.state();
        while state.fault.is_none() && busy(&state) {
            state.awaited = true;
            self.core().work_queued.notify_one();
            state = self.core().work_done.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        state
    }
}
