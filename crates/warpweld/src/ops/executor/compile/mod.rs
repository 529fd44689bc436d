//! Compiles one rank's part of a plan to the interpreter's bytecode.

mod addresses;
mod compiler;
mod moves;
mod signals;

use warpweld_kernels::plan::{CodeWord, Opcode, flags};
use warpweld_plan::program::{Action, BufferType, Owner, Program, Step};

pub(super) use self::compiler::{CompileTarget, Compiler};
use super::access_map::AccessMap;
use super::bytecode::{Assembler, Instruction};
use super::error_flag::{OpLocation, Wait};
use super::steps;
use super::timeline::Timeline;

impl<'a> Compiler<'a> {
    pub fn new(
        (program, accesses): (&'a Program, &'a AccessMap),
        mut target: CompileTarget<'a>,
        waits: &'a mut Vec<Wait>,
        timeline: Option<&'a mut Timeline>,
    ) -> Self {
        let rank_program = &program.ranks[target.rank as usize];
        let spans_all = |members: &Vec<u32>| members.len() == program.ranks.len();
        target.multicast = target.multicast.filter(|_| program.groups.iter().any(spans_all));
        Self {
            program,
            rank_program,
            accesses,
            target,
            assembler: Assembler::new(rank_program.blocks.len()),
            waits,
            timeline,
            location: OpLocation::default(),
            unit: None,
            move_flags: if target.multicast.is_some() { flags::ALIAS_FENCE } else { 0 },
            signal_flags: 0,
            packet_flags: if super::fences::are_needed(program, accesses) {
                flags::FENCED
            } else {
                0
            },
            is_contended: signals::contention(rank_program, &target.layout),
            senders: moves::senders(program, target.rank),
        }
    }

    /// Returns the bytecode, and the number of words in a page.
    pub fn compile(mut self) -> (Vec<CodeWord>, u32) {
        for (block, steps) in (0..).zip(&self.rank_program.blocks) {
            self.location = OpLocation::added(block, "start");
            self.timestamp(None);
            // This NOP stops the call at once if an earlier call has failed. That call left the
            // counters unbalanced, so they could let this one through too early.
            if self.accesses.has_counters || self.accesses.shares_plain_data {
                self.assembler.push(Instruction {
                    flags: self.move_flags,
                    ..Instruction::new(Opcode::NOP, Vec::new())
                });
            }
            // The opening signals need no address, so they travel at the same time as the
            // addresses.
            let is_signal = |step: &&Step| matches!(step.action, Action::Signal(_) | Action::Nop);
            let (signals, rest) = steps.split_at(steps.iter().take_while(is_signal).count());
            self.send_addresses();
            self.signal_flags = if self.target.multicast.is_none() { flags::RELAXED } else { 0 };
            self.steps(signals, None);
            self.signal_flags = 0;
            self.location = OpLocation::added(block, "exchange of addresses");
            self.receive_addresses(rest);
            // Plain data carries no flag, so a rank must not touch a peer's before it knows that
            // their calls agree.
            if self.accesses.shares_plain_data {
                self.assembler.await_tags_once();
            }
            self.steps(rest, None);
            // A peer that has given up meanwhile has overwritten what this block read there, so the
            // tags are checked again.
            if self.accesses.shares_plain_data {
                self.assembler.await_tags();
            }
            self.assembler.await_tags_once();
            self.location = OpLocation::added(block, "clearing of packets");
            self.clear_packets();
            self.assembler.end_block();
        }
        self.assembler.finish()
    }

    fn steps(&mut self, steps: &[Step], pipeline: Option<u32>) {
        for step in self.fused(steps) {
            let location = OpLocation { pipeline, op: step.op, name: step.name, ..self.location };
            self.location = location;
            match &step.action {
                Action::Nop => continue,
                Action::Barrier(id) => self.barrier(*id),
                Action::Signal(channels) => self.signal(channels),
                Action::Wait(channels) => self.wait(channels),
                Action::Flush(_) => self.flush(),
                Action::Release(semaphores) => self.release(semaphores),
                Action::Acquire(semaphores) => self.acquire(semaphores),
                Action::Move(data) => self.move_step(data),
                Action::Send(transfer) => self.send(transfer),
                Action::Pipeline(pipeline) => {
                    let first = self.assembler.new_page();
                    if let Some(timeline) = &mut self.timeline {
                        timeline.begin_pipeline(&pipeline.steps);
                    }
                    self.unit = Some(pipeline.unit);
                    self.steps(&pipeline.steps, Some(step.op.unwrap_or(0)));
                    self.assembler.repeat(first, pipeline.unit, pipeline.chunks);
                    if let Some(timeline) = &mut self.timeline {
                        timeline.end_pipeline();
                    }
                    (self.unit, self.location) = (None, location);
                }
            }
            self.timestamp(Some(location));
        }
    }

    /// Fuses consecutive steps that pack the same plain data for different ranks, so that the data
    /// is loaded once. Nothing is fused when tracing, so that a trace shows the ops as they were
    /// written.
    fn fused(&self, steps: &[Step]) -> Vec<Step> {
        let mut steps = steps.to_vec();
        steps.retain(steps::has_effect);
        steps.dedup_by(|later, kept| {
            let (Action::Move(later), Action::Move(kept)) = (&later.action, &mut kept.action)
            else {
                return false;
            };
            let fuses = self.timeline.is_none()
                && (&later.sources, later.extent) == (&kept.sources, kept.extent)
                && matches!(later.sources[..], [range] if matches!(range.owner, Owner::Rank(_)))
                && later
                    .destinations
                    .iter()
                    .chain(&kept.destinations)
                    .all(|range| range.buffer_type == BufferType::Packets);
            kept.destinations.extend(later.destinations.iter().filter(|_| fuses));
            fuses
        });
        steps
    }
}
