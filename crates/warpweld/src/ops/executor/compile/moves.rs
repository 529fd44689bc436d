//! The steps that move data.

use std::collections::BTreeMap;
use std::slice;

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, IS_PACKETS, Opcode, Var, flags, padded_sources};
use warpweld_plan::program::{Area, Extent, Move, Owner, Program, Reduction, Run, Transfer};

use super::Compiler;
use crate::ops::executor::pages::{Code, span};
use crate::ops::executor::survey::{self, Place};

pub(super) fn senders(program: &Program, receiver: u32) -> BTreeMap<u32, u32> {
    let mut senders = BTreeMap::new();
    for (rank, _, steps) in survey::blocks(program) {
        for ([_, stored], _) in steps.iter().filter_map(|step| survey::runs(&step.action)) {
            let is_received =
                |place: &Place| (place.owner, place.area) == (receiver, Area::Packets);
            let received = survey::places(program, stored).filter(is_received);
            senders.extend(received.map(|place| (place.chunk, rank)));
        }
    }
    senders
}

impl Compiler<'_> {
    /// The address of a run, if its owner's workspace is at `workspace`.
    fn address_in(&self, workspace: u64, Place { owner, area, chunk }: Place) -> CodeWord {
        let (layout, cell) =
            (self.setting.layout, CodeWord { chunks: chunk, ..CodeWord::zeroed() });
        let (halves, chunks) = match (area, self.setting.staging) {
            (Area::Scratch, _) => (layout.scratch, chunk),
            (Area::Packets, _) => (layout.packets, 2 * chunk),
            _ if owner == self.setting.rank => {
                return CodeWord { var: Var::LOCAL.plus(area as u32), ..cell };
            }
            (_, Some(staging)) => {
                return CodeWord { value: workspace + staging[area as usize], ..cell };
            }
            (_, None) => return CodeWord { var: Var::PEERS.plus(2 * owner + area as u32), ..cell },
        };
        CodeWord { value: workspace + halves.start, chunks, stride: halves.stride, ..cell }
    }

    fn address(&self, place: Place) -> CodeWord {
        self.address_in(self.workspace(place.owner), place)
    }

    /// For a run of one rank's, or this rank's copy of a group's.
    fn place(&self, run: &Run) -> Place {
        let owner = if let Owner::Rank(rank) = run.owner { rank } else { self.setting.rank };
        let (area, first) = self.program.home(owner, run.area);
        Place { owner, area, chunk: first + run.chunk }
    }

    fn operands(&mut self, runs: &[Run], are_sources: bool) -> Vec<CodeWord> {
        let program = self.program;
        let operand = |place: Place| {
            let cell = self.address(place);
            if place.area != Area::Packets {
                return cell;
            }
            let cell = CodeWord { value: cell.value | IS_PACKETS, ..cell };
            let sender = self.senders.range(..=place.chunk).next_back().map(|(_, &rank)| rank);
            if are_sources {
                self.named(cell, 0, sender.filter(|&rank| rank != self.setting.rank))
            } else {
                cell
            }
        };
        survey::places(program, runs).map(operand).collect()
    }

    fn fold(
        &mut self,
        [sources, destinations]: [&[Run]; 2],
        extent: Extent,
        reduction: Reduction,
    ) -> Code {
        let has_packets = sources.iter().chain(destinations).any(|run| run.area == Area::Packets);
        let mut code = Code {
            opcode: Opcode::MOVE_PLAIN,
            flags: self.move_flags,
            header: CodeWord { var: Var::OPERATORS.plus(reduction as u32), ..CodeWord::zeroed() },
            span: span(extent, self.unit),
            sources: self.operands(sources, true),
            destinations: self.operands(destinations, false),
        };
        if let (true, Some(&last)) = (has_packets, code.sources.last()) {
            let terms = code.sources.len();
            code.sources.resize(padded_sources(terms), last);
            code.opcode = Opcode::MOVE_PACKETS;
            code.flags |= self.packet_flags | (terms as u32) << flags::TERMS_SHIFT;
        }
        code
    }

    pub(super) fn movement(&mut self, data: &Move) {
        let mut code = self.fold([&data.sources, &data.destinations], data.extent, data.reduction);
        if let Some(switched) = self.switched(data, &code) {
            code.flags |= switched.flags;
            self.pages.push(switched);
        }
        self.pages.push(code);
    }

    /// The same move by `multimem`, if that can do it. Packets stay out, because it moves each word by
    /// itself, and a flag could overtake its data.
    fn switched(&self, data: &Move, unicast: &Code) -> Option<Code> {
        let (multicast, &[from], &[to]) =
            (self.setting.multicast?, &data.sources[..], &data.destinations[..])
        else {
            return None;
        };
        let members =
            |run: &Run| survey::places(self.program, slice::from_ref(run)).collect::<Vec<_>>();
        // One address must stand for the run on every rank.
        let is_multicast = |run: &Run| {
            let (members, own) = (members(run), self.place(run));
            members.len() == self.program.ranks.len()
                && members.iter().all(|place| place.chunk == own.chunk)
        };
        let ([loads, stores], places) =
            ([&from, &to].map(is_multicast), [&from, &to].map(|run| self.place(run)));
        let fits = unicast.opcode == Opcode::MOVE_PLAIN
            && (loads || stores)
            && if loads { data.reduction == Reduction::Sum } else { members(&from).len() == 1 }
            && (stores || members(&to).len() == 1);
        let operand = |place: Place, is_multicast: bool, fences: bool| {
            let cell = match is_multicast {
                false => self.address(place),
                true if !place.is_callers() => self.address_in(multicast, place),
                true => {
                    CodeWord { var: Var::MULTICAST.plus(place.area as u32), ..self.address(place) }
                }
            };
            CodeWord { args: [u32::from(is_multicast) | u32::from(fences) << 1, 0], ..cell }
        };
        let crosses = loads != stores
            && (places[0].area, places[0].chunk) == (places[1].area, places[1].chunk);
        fits.then(|| Code {
            opcode: Opcode::MOVE_NVLS,
            flags: unicast.flags | if loads { flags::NVLS_REDUCE } else { flags::NVLS_STORE },
            sources: vec![operand(places[0], loads, false)],
            destinations: vec![operand(places[1], stores, crosses)],
            ..*unicast
        })
    }

    pub(super) fn send(&mut self, &Transfer { from, to, extent, awaits_packets, .. }: &Transfer) {
        if awaits_packets {
            let code = self.fold([&[from], &[]], extent, Reduction::Sum);
            self.pages.push(code);
        }
        let (from, to) = (self.place(&from), self.place(&to));
        let source = self.named(self.address(from), (from.area == Area::Packets).into(), None);
        self.pages.push(Code {
            span: span(extent, self.unit),
            destinations: vec![CodeWord { args: [to.owner, 0], ..self.address(to) }],
            ..Code::new(Opcode::POST, vec![source])
        });
    }
}
