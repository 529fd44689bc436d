//! Streams, and the queues behind them that the worker drains.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::races::Clock;
use crate::{Fault, Gpu, Launch};

/// Set to the time at which a stream reaches it.
pub type Timestamp = Arc<OnceLock<Instant>>;

pub(crate) enum Command {
    /// With what the host was ordered after when it queued this.
    Run(Launch, Arc<Clock>),
    Record(Timestamp),
}

pub(crate) struct Queue {
    pub(crate) gpu: usize,
    pub(crate) commands: VecDeque<Command>,
    /// Commands that are queued or running. A stream with none has no queue.
    pub(crate) unfinished: usize,
}

/// A queue of work that runs in order.
pub struct Stream {
    pub(crate) gpu: Gpu,
    pub(crate) id: u64,
}

impl Stream {
    /// A number that no other stream of the machine has had.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Queues a kernel.
    pub fn launch(&self, launch: Launch) -> Result<(), Fault> {
        let config = self.gpu.machine.config();
        match launch.refusal(config) {
            Some(report) => Err(Fault { report, seed: config.seed }),
            None => self.push(|host| Command::Run(launch, Arc::clone(host))),
        }
    }

    /// Queues the taking of a time.
    pub fn record(&self) -> Result<Timestamp, Fault> {
        let timestamp = Timestamp::default();
        self.push(|_| Command::Record(Arc::clone(&timestamp)))?;
        Ok(timestamp)
    }

    /// Waits for everything queued here.
    pub fn synchronize(&self) -> Result<(), Fault> {
        self.gpu.machine.wait_for(|stream, _| stream == self.id)
    }

    fn push(&self, command: impl FnOnce(&Arc<Clock>) -> Command) -> Result<(), Fault> {
        let mut board = self.gpu.machine.board();
        if let Some(fault) = &board.fault {
            return Err(fault.clone());
        }
        if board.queues.is_empty() {
            self.gpu.machine.shared().work_queued.notify_one();
        }
        let command = command(&board.host.clock);
        let empty = Queue { gpu: self.gpu.index, commands: VecDeque::new(), unfinished: 0 };
        let queue = board.queues.entry(self.id).or_insert(empty);
        queue.commands.push_back(command);
        queue.unfinished += 1;
        Ok(())
    }
}
