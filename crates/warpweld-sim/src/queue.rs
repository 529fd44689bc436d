//! The streams' command queues, and the other state that host threads share with the worker thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Instant;

use crate::fault::Fault;
use crate::launch::{Config, Launch};
use crate::memory::global::AddressSpace;
use crate::race::clock::Clock;
use crate::race::host::HostOrder;
use crate::race::log::RaceLog;
use crate::traffic::Traffic;

/// Set when a stream reaches an event. It holds the time, and the clock of all work before the
/// event.
pub(crate) type EventRecord = Arc<OnceLock<(Instant, Clock)>>;

pub(crate) enum Command {
    /// A launch, and the host's clock at the time that it was queued.
    Run(Launch, Arc<Clock>),
    /// An event to record, and the host's clock at the time that it was queued.
    Record(EventRecord, Arc<Clock>),
    Wait(EventRecord),
}

pub(crate) struct Queue {
    pub(crate) gpu: usize,
    pub(crate) commands: VecDeque<Command>,
    /// The number of commands that are queued or running. A stream with none has no queue.
    pub(crate) unfinished: usize,
}

/// Everything that host threads and the worker both touch.
#[derive(Default)]
pub(crate) struct SharedState {
    pub(crate) queues: BTreeMap<u64, Queue>,
    pub(crate) memory: Arc<AddressSpace>,
    pub(crate) traffic: Vec<Traffic>,
    pub(crate) host: HostOrder,
    pub(crate) fault: Option<Fault>,
    pub(crate) races: RaceLog,
    /// Whether a host thread is waiting for queued work, which then starts without the start delay.
    pub(crate) awaited: bool,
    pub(crate) closed: bool,
    /// Whether a multicast view has ever been made.
    pub(crate) has_multicast: bool,
    pub(crate) streams_made: u64,
}

impl SharedState {
    /// Returns the fault that has stopped the machine, if there is one.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        self.fault.clone().map_or(Ok(()), Err)
    }
}

/// All that the worker thread needs of a machine.
pub(crate) struct MachineCore {
    pub(crate) config: Config,
    pub(crate) state: Mutex<SharedState>,
    pub(crate) work_queued: Condvar,
    pub(crate) work_done: Condvar,
}
