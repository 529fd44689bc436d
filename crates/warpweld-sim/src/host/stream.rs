//! Streams and events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::gpu::Gpu;
use super::machine::Machine;
use crate::fault::{Fault, Severity};
use crate::launch::Launch;
use crate::queue::{Command, EventRecord, Queue};
use crate::race::clock::Clock;

/// A queue of work that runs in order.
pub struct Stream {
    gpu: Gpu,
    id: u64,
}

/// A point in a stream, which the host and other streams can wait for.
pub struct Event {
    machine: Machine,
    reached: EventRecord,
}

impl Event {
    /// Whether the event was recorded on `machine`.
    pub fn is_of(&self, machine: &Machine) -> bool {
        std::ptr::eq(self.machine.core(), machine.core())
    }

    /// The time at which the stream reached the event, if it has.
    pub fn time(&self) -> Option<Instant> {
        self.reached.get().map(|(time, _)| *time)
    }

    /// Waits until the stream has reached the event, and not for that stream's later work. It
    /// returns a sticky fault, or a race of the work before the event.
    pub fn synchronize(&self) -> Result<(), Fault> {
        let mut state = self.machine.wait_while(|_| self.reached.get().is_none());
        let Some((_, before)) = self.reached.get() else { return state.check() };
        state.host.follow(before.clone());
        self.machine.outcome(&mut state, |kernel| before.follows(kernel))
    }
}

impl Gpu {
    /// Makes a stream.
    pub fn stream(&self) -> Stream {
        let mut state = self.machine.state();
        state.streams_made += 1;
        Stream { gpu: self.clone(), id: state.streams_made }
    }
}

impl Stream {
    /// A number that no other stream of the machine has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Queues a kernel.
    pub fn launch(&self, launch: Launch) -> Result<(), Fault> {
        let config = self.gpu.machine.config();
        match launch.why_invalid(config) {
            Some(report) => {
                Err(Fault { report, seed: config.seed, severity: Severity::InvalidLaunch })
            }
            None => self.push(|host| Command::Run(launch, Arc::clone(host))),
        }
    }

    /// Queues an event.
    pub fn record(&self) -> Result<Event, Fault> {
        let reached = EventRecord::default();
        self.push(|host| Command::Record(Arc::clone(&reached), Arc::clone(host)))?;
        Ok(Event { machine: self.gpu.machine.clone(), reached })
    }

    /// Makes later work wait for an event, which must be [of this machine](Event::is_of).
    pub fn wait(&self, event: &Event) -> Result<(), Fault> {
        assert!(event.is_of(&self.gpu.machine), "the event is another machine's");
        self.push(|_| Command::Wait(Arc::clone(&event.reached)))
    }

    /// Waits for everything queued on this stream. It returns a sticky fault, or a race of that
    /// work.
    pub fn synchronize(&self) -> Result<(), Fault> {
        self.gpu.machine.synchronize(|stream, _| stream == self.id)
    }

    fn push(&self, command: impl FnOnce(&Arc<Clock>) -> Command) -> Result<(), Fault> {
        let mut state = self.gpu.machine.state();
        state.check()?;
        if state.queues.is_empty() {
            self.gpu.machine.core().work_queued.notify_one();
        }
        let command = command(&state.host.clock);
        let empty = Queue { gpu: self.gpu.index, commands: VecDeque::new(), unfinished: 0 };
        let queue = state.queues.entry(self.id).or_insert(empty);
        queue.commands.push_back(command);
        queue.unfinished += 1;
        Ok(())
    }
}
