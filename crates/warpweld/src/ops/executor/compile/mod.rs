//! Turns one rank's part of a plan into the interpreter's pages.

mod moves;
mod signals;

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, MAILBOX_BYTES, Opcode, flags};
use warpweld_plan::program::{Action, Area, Owner, Program, Rank, Step};

use super::alarm::{Site, Wait};
use super::layout::PlanLayout;
use super::pages::{Code, Pages};
use super::survey::{self, Survey};
use super::trace::Timeline;
use crate::comm::islands::P2pDomains;

/// Where a plan is to run.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub rank: u32,
    pub islands: &'a P2pDomains,
    pub layout: PlanLayout,
    /// Where every rank's input and output lie, if they are always staged when peers use them.
    pub staging: Option<[u64; 2]>,
    /// The workspaces' multicast address, if the switch may be used.
    pub multicast: Option<u64>,
    pub has_proxy: bool,
}

pub(super) struct Compiler<'a> {
    program: &'a Program,
    part: &'a Rank,
    survey: &'a Survey,
    setting: Setting<'a>,
    pages: Pages,
    /// What the names in the cells stand for, from 1.
    waits: &'a mut Vec<Wait>,
    timeline: Option<&'a mut Timeline>,
    site: Site,
    /// Of the pipeline that is being compiled.
    unit: Option<u64>,
    /// The flags of every move, and those that one with packets adds.
    move_flags: u32,
    packet_flags: u32,
    /// Of a signal that no other block shares, at this point of the block.
    signal_flags: u32,
    /// For each counter that this rank adds to, by its own end, whether several blocks do.
    is_contended: BTreeMap<u64, bool>,
    /// For each run of this rank's packets, by its first chunk, who stores it.
    senders: BTreeMap<u32, u32>,
}

impl<'a> Compiler<'a> {
    pub fn new(
        (program, survey): (&'a Program, &'a Survey),
        mut setting: Setting<'a>,
        waits: &'a mut Vec<Wait>,
        timeline: Option<&'a mut Timeline>,
    ) -> Self {
        let part = &program.ranks[setting.rank as usize];
        let spans_all = |members: &Vec<u32>| members.len() == program.ranks.len();
        setting.multicast = setting.multicast.filter(|_| program.groups.iter().any(spans_all));
        Self {
            program,
            part,
            survey,
            setting,
            pages: Pages::new(part.blocks.len()),
            waits,
            timeline,
            site: Site::default(),
            unit: None,
            move_flags: if setting.multicast.is_some() { flags::ALIAS_FENCE } else { 0 },
            signal_flags: 0,
            packet_flags: if super::fences::are_needed(program, survey) {
                flags::FENCED
            } else {
                0
            },
            is_contended: signals::contention(part, &setting.layout),
            senders: moves::senders(program, setting.rank),
        }
    }

    /// Gives the pages, and the cells in each.
    pub fn compile(mut self) -> (Vec<CodeWord>, u32) {
        for (block, steps) in (0..).zip(&self.part.blocks) {
            self.site = Site::added(block, "start");
            self.stamp(None);
            // After a failed call the counts are uneven, and would let this one through too early.
            if self.survey.has_counters || self.survey.shares_plain_data {
                self.pages
                    .push(Code { flags: self.move_flags, ..Code::new(Opcode::NOP, Vec::new()) });
            }
            // Opening signals need no address, so they travel while the addresses do.
            let is_signal =
                |step: &&Step| matches!(step.action, Action::Signal(_) | Action::Nothing);
            let (signals, rest) = steps.split_at(steps.iter().take_while(is_signal).count());
            self.send_addresses();
            self.signal_flags = if self.setting.multicast.is_none() { flags::RELAXED } else { 0 };
            self.steps(signals, None);
            self.signal_flags = 0;
            self.site = Site::added(block, "exchange of addresses");
            // Plain data has no flag, so no rank may touch a peer's before it knows that their calls agree.
            let confirm =
                |pages: &mut Pages| self.survey.shares_plain_data.then(|| pages.confirm());
            confirm(&mut self.pages);
            self.receive_addresses(rest);
            self.steps(rest, None);
            // A peer that has given up meanwhile has spoilt what this block read there.
            confirm(&mut self.pages);
            self.pages.confirm_once();
            self.site = Site::added(block, "clearing of packets");
            self.clear_packets();
            self.pages.end_block();
        }
        self.pages.finish()
    }

    fn steps(&mut self, steps: &[Step], pipeline: Option<u32>) {
        for step in self.fused(steps) {
            let site = Site { pipeline, op: step.op, name: step.name, ..self.site };
            self.site = site;
            match &step.action {
                Action::Nothing => continue,
                Action::Barrier(id) => self.barrier(*id),
                Action::Signal(channels) => self.signal(channels),
                Action::Wait(channels) => self.wait(channels),
                Action::Flush(_) => self.flush(),
                Action::Release(semaphores) => self.release(semaphores),
                Action::Acquire(semaphores) => self.acquire(semaphores),
                Action::Move(data) => self.movement(data),
                Action::Send(transfer) => self.send(transfer),
                Action::Pipeline(pipeline) => {
                    let first = self.pages.turn();
                    if let Some(timeline) = &mut self.timeline {
                        timeline.begin_pipeline(&pipeline.steps);
                    }
                    self.unit = Some(pipeline.unit);
                    self.steps(&pipeline.steps, Some(step.op.unwrap_or(0)));
                    self.pages.repeat(first, pipeline.unit, pipeline.chunks);
                    if let Some(timeline) = &mut self.timeline {
                        timeline.end_pipeline();
                    }
                    (self.unit, self.site) = (None, site);
                }
            }
            self.stamp(Some(site));
        }
    }

    /// Joins neighbours that pack the same plain data for different ranks, so that it is loaded once.
    /// A trace shows ops as they were written.
    fn fused(&self, steps: &[Step]) -> Vec<Step> {
        let mut steps = steps.to_vec();
        steps.retain(survey::has_effect);
        steps.dedup_by(|later, kept| {
            let (Action::Move(later), Action::Move(kept)) = (&later.action, &mut kept.action)
            else {
                return false;
            };
            let fuses = self.timeline.is_none()
                && (&later.sources, later.extent) == (&kept.sources, kept.extent)
                && matches!(later.sources[..], [run] if matches!(run.owner, Owner::Rank(_)))
                && later
                    .destinations
                    .iter()
                    .chain(&kept.destinations)
                    .all(|run| run.area == Area::Packets);
            kept.destinations.extend(later.destinations.iter().filter(|_| fuses));
            fuses
        });
        steps
    }

    /// Marks the end of an op, or the start of the block.
    fn stamp(&mut self, ended: Option<Site>) {
        if let Some(timeline) = &mut self.timeline {
            self.pages.push(timeline.stamp(self.site.block, ended));
        }
    }

    /// Gives a cell its first word, and a name for a failed wait on it to report.
    fn named(&mut self, cell: CodeWord, word: u32, awaited: Option<u32>) -> CodeWord {
        self.waits.push(Wait { site: self.site, awaited });
        CodeWord { args: [word, self.waits.len() as u32], ..cell }
    }

    /// The address of a rank's workspace. Out of reach it is 0, which leaves the proxy an offset.
    fn workspace(&self, rank: u32) -> u64 {
        self.setting.islands.addresses[rank as usize].unwrap_or(0)
    }

    fn mailbox(&self, reader: u32, word: u32) -> CodeWord {
        let letters = self.setting.layout.letters;
        CodeWord {
            value: self.workspace(reader) + letters.start + u64::from(word) * MAILBOX_BYTES,
            stride: letters.stride,
            ..CodeWord::zeroed()
        }
    }

    /// Tells peers where the buffers lie that they use.
    fn send_addresses(&mut self) {
        let Setting { rank, staging: None, .. } = self.setting else { return };
        let mut told = Vec::new();
        for (area, pairs) in self.survey.visits.iter().enumerate().filter(|_| self.site.block == 0)
        {
            for &(visitor, _) in pairs.iter().filter(|&&(_, owner)| owner == rank) {
                let to = self.mailbox(visitor, word(rank, area));
                told.push(CodeWord { args: [word(visitor, area), 0], ..to });
            }
        }
        if !told.is_empty() {
            self.pages.push(Code::new(Opcode::SEND_ADDRESSES, told));
        }
    }

    /// Learns where the peers' buffers lie that these steps use.
    fn receive_addresses(&mut self, steps: &[Step]) {
        let Setting { rank, staging: None, .. } = self.setting else { return };
        let sides = survey::flat(steps)
            .filter_map(|step| survey::runs(&step.action))
            .flat_map(|(sides, _)| sides);
        let used = sides.flat_map(|runs| survey::places(self.program, runs));
        let used = used.filter(|place| place.is_callers() && place.owner != rank);
        let asked: BTreeMap<_, _> =
            used.map(|place| (word(place.owner, place.area as usize), place.owner)).collect();
        if !asked.is_empty() {
            let letters = asked
                .into_iter()
                .map(|(word, owner)| self.named(self.mailbox(rank, word), word, Some(owner)))
                .collect();
            self.pages.push(Code::new(Opcode::RECEIVE_ADDRESSES, letters));
            self.stamp(Some(self.site));
            // Addresses are worked out when a page is staged.
            self.pages.turn();
        }
    }
}

/// Names a rank's input or output in a letter.
fn word(rank: u32, area: usize) -> u32 {
    2 * rank + area as u32
}
