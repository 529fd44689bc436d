//! Runs calls on a device, and compares all their memory with the reference.

use anyhow::{Context, Result};
use warpweld::{Group, GroupOptions, Stream, bf16, f16};

use super::call::{Call, Data, Method, Type};
use super::launch::launch;
use super::place::{Placement, Placer};
use super::steps::Steps;
use crate::harness::Rank;
use crate::harness::image::{Image, Packing, Uploaded};

/// The most calls by which a rank may run ahead. A thread that has filled the driver's queue can hold up
/// the launches that its kernels wait for.
const MAX_LEAD: usize = 100;

/// Calls whose operands are on the device. They share no tensor, so all can be checked at the end.
pub struct Script<'a> {
    rank: &'a Rank<'a>,
    calls: Vec<(Call, Placement)>,
    packing: Packing,
    memory: Uploaded,
}

/// Runs calls back to back in a new group, and checks them.
pub fn run(rank: &Rank, calls: &[Call], packing: Packing) -> Result<()> {
    run_in(rank, &mut rank.group(largest_message(calls))?, calls, packing)
}

pub fn run_in(rank: &Rank, group: &mut Group, calls: &[Call], packing: Packing) -> Result<()> {
    Script::new(rank, group, calls, packing)?.run(group)
}

/// Captures calls of bf16 in a new group, which has loaded only what it does by itself, and replays them on
/// other data.
pub fn replay(rank: &Rank, calls: &[Call]) -> Result<()> {
    let options =
        GroupOptions::new::<bf16>(1, largest_message(calls) / 2).one_shot_limit(usize::MAX);
    let mut group = Group::new(&rank.device, rank.bootstrap, &rank.routed(options))?;
    let mut script = Script::new(rank, &mut group, calls, Packing::Guarded)?;
    let graph = rank.stream.capture(|| {
        (0..calls.len()).try_for_each(|number| script.launch(number, &mut group, &rank.stream))
    })?;
    for seed in 0..3 {
        script.refill(&Vec::from_iter(calls.iter().map(|call| call.with(Data::Seeded(seed)))))?;
        // SAFETY: the script and the group outlive the wait in `check`.
        unsafe { graph.launch(&rank.stream) }?;
        script.check(&mut group)?;
    }
    Ok(())
}

pub fn largest_message(calls: &[Call]) -> usize {
    calls.iter().map(Call::message_bytes).max().unwrap_or(0)
}

/// Checks that a group can do a call of 1,024 bytes by each algorithm.
pub fn works(rank: &Rank, group: &mut Group) -> Result<()> {
    let calls = Method::SUMS.map(|method| Call::new(Type::F32, [4, 64], method, Steps::FUSED));
    run_in(rank, group, &calls, Packing::Guarded)
}

fn lay_out(rank: &Rank, calls: &[Call], packing: Packing) -> (Image, Vec<(Call, Placement)>) {
    let mut image = Image::new(packing);
    let place = |(number, call): (usize, &Call)| {
        let label = format!("call {number}, {call:?}");
        let placer =
            Placer { call, image: &mut image, label: &label, rank: rank.index, world: rank.world };
        let placement = match call.element {
            Type::Bf16 => placer.place::<bf16>(),
            Type::F16 => placer.place::<f16>(),
            Type::F32 => placer.place::<f32>(),
        };
        (*call, placement)
    };
    let calls = calls.iter().enumerate().map(place).collect();
    (image, calls)
}

impl<'a> Script<'a> {
    /// Uploads the calls' operands. All ranks call this together.
    pub fn new(
        rank: &'a Rank,
        group: &mut Group,
        calls: &[Call],
        packing: Packing,
    ) -> Result<Self> {
        let (image, calls) = lay_out(rank, calls, packing);
        let memory =
            image.upload_with(&rank.device, |len| group.symmetric_zeros(rank.bootstrap, len))?;
        rank.host_barrier().map(|()| Self { rank, calls, packing, memory })
    }

    /// Gives the same calls other data, at the same addresses. All ranks call this together.
    pub fn refill(&mut self, calls: &[Call]) -> Result<()> {
        let (image, _) = lay_out(self.rank, calls, self.packing);
        self.memory.replace(&self.rank.stream, image)?;
        self.rank.host_barrier()
    }

    /// Puts back what the memory held before the calls. All ranks call this together.
    pub fn rewind(&mut self) -> Result<()> {
        self.memory.rewind(&self.rank.stream)?;
        self.rank.host_barrier()
    }

    pub fn run(&self, group: &mut Group) -> Result<()> {
        self.run_after(group, |_| Ok(()))
    }

    /// Runs `before` ahead of each call, and checks all results. Nothing waits for the device until the end.
    pub fn run_after(&self, group: &mut Group, before: impl Fn(usize) -> Result<()>) -> Result<()> {
        for number in 0..self.calls.len() {
            if number % MAX_LEAD == MAX_LEAD - 1 {
                self.rank.host_barrier()?;
            }
            before(number)?;
            self.launch(number, group, &self.rank.stream)?;
        }
        self.check(group)
    }

    /// Waits for the stream, and compares every byte of the memory with what it should hold.
    pub fn check(&self, group: &mut Group) -> Result<()> {
        let finished = group.synchronize(&self.rank.stream);
        // After a timeout, the first wrong byte shows which call stalled.
        let compared = self.memory.check(&self.rank.stream);
        match (finished, compared) {
            (Err(error), Err(wrong)) => Err(anyhow::Error::from(error).context(wrong)),
            (finished, compared) => finished.map_err(Into::into).and(compared),
        }
    }

    pub fn launch(&self, number: usize, group: &mut Group, stream: &Stream) -> Result<()> {
        let placed @ (call, _) = &self.calls[number];
        let launch = match call.element {
            Type::Bf16 => launch::<bf16>,
            Type::F16 => launch::<f16>,
            Type::F32 => launch::<f32>,
        };
        // SAFETY: the placement was made for this call, and dropping the memory waits for the device.
        let launched = unsafe { launch(placed, &self.memory, (&self.rank.device, group), stream) };
        launched.with_context(|| format!("call {number}, {call:?}"))
    }
}
