//! Records the time at which each block ends each op. Timestamps are instructions in the bytecode,
//! so an executor that does not trace pays nothing.

use warpweld_kernels::plan::{Opcode, TRACED_ROUNDS};
use warpweld_plan::program::{Action, Step};

use super::bytecode::{Instruction, constant};
use super::error_flag::OpLocation;
use super::plan::Plan;
use super::steps;
use crate::device::{Buffer, Device, StreamRef};
use crate::error::Result;

/// A time in nanoseconds, and the flag of the call that took it.
type Timestamp = [u64; 2];

/// The meaning of one timestamp.
#[derive(Clone, Copy)]
struct TimestampInfo {
    block: u32,
    /// The op that has just ended, or `None` at the block's start.
    ended: Option<OpLocation>,
    round: u32,
}

/// The timestamps of one plan on one rank. Each block's are stored in the order in which they are
/// taken.
pub(super) struct Timeline {
    timestamps: Buffer<Timestamp>,
    infos: Vec<TimestampInfo>,
    /// The number of timestamps in one round of the pipeline that is being compiled.
    in_round: usize,
}

/// One execution of one op.
pub(super) struct Event {
    pub plan: usize,
    pub location: OpLocation,
    pub round: u32,
    pub nanoseconds: [u64; 2],
}

fn count(steps: &[Step]) -> usize {
    steps.iter().filter(|step| steps::has_effect(step)).count()
}

impl Timeline {
    pub fn new(device: &Device, plan: &Plan, rank: usize) -> Result<Self> {
        let in_pipeline = |step: &Step| match &step.action {
            Action::Pipeline(pipeline) => count(&pipeline.steps) * TRACED_ROUNDS as usize,
            _ => 0,
        };
        // A block also records its start, and the end of its exchange of addresses.
        let of_block = |steps: &Vec<Step>| {
            2 + count(steps) + steps::flatten(steps).map(in_pipeline).sum::<usize>()
        };
        let timestamps =
            device.zeros(plan.program().ranks[rank].blocks.iter().map(of_block).sum())?;
        Ok(Self { timestamps, infos: Vec::new(), in_round: 0 })
    }

    /// Reserves the next timestamp, and returns the instruction that takes it.
    pub fn timestamp(&mut self, block: u32, ended: Option<OpLocation>) -> Instruction {
        let [offset, stride] = [self.infos.len(), self.in_round]
            .map(|timestamps| (timestamps * size_of::<Timestamp>()) as u64);
        self.infos.push(TimestampInfo { block, ended, round: 0 });
        Instruction::bare(
            Opcode::TIMESTAMP,
            constant(self.timestamps.memory.address() + offset),
            constant(stride),
        )
    }

    pub fn begin_pipeline(&mut self, steps: &[Step]) {
        self.in_round = count(steps);
    }

    pub fn end_pipeline(&mut self) {
        let first = self.infos[self.infos.len() - std::mem::take(&mut self.in_round)..].to_vec();
        for round in 1..TRACED_ROUNDS {
            self.infos.extend(first.iter().map(|&info| TimestampInfo { round, ..info }));
        }
    }

    /// Returns the number of blocks that take timestamps.
    pub fn blocks(&self) -> u32 {
        self.infos.last().map_or(0, |info| info.block + 1)
    }

    /// Reads the events of the latest call. Timestamps with another call's flag are stale, and are
    /// skipped.
    pub fn events(&self, plan: usize, stream: StreamRef<'_>) -> Result<Vec<Event>> {
        let (mut events, mut last) = (Vec::new(), [0; 2]);
        for (&TimestampInfo { ended, round, .. }, timestamp) in
            self.infos.iter().zip(self.timestamps.read(stream)?)
        {
            match ended {
                Some(_) if timestamp[1] != last[1] || timestamp[1] == 0 => continue,
                Some(location) => events.push(Event {
                    plan,
                    location,
                    round,
                    nanoseconds: [last[0], timestamp[0]],
                }),
                None => {}
            }
            last = timestamp;
        }
        Ok(events)
    }
}
