//! Compiles the steps that move data.

use std::collections::BTreeMap;
use std::slice;

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, IS_PACKETS, Opcode, Var, flags, padded_sources};
use warpweld_plan::program::{
    BufferType, ChunkRef, Extent, Move, Owner, Program, Reduction, Transfer,
};

use super::compiler::Compiler;
use crate::ops::executor::bytecode::{Instruction, span};
use crate::ops::executor::steps::{self, ResolvedChunk};

/// Returns the rank that stores each range of `receiver`'s packets, so that a timeout can name it.
pub(super) fn senders(program: &Program, receiver: u32) -> BTreeMap<u32, u32> {
    let mut senders = BTreeMap::new();
    for (rank, _, steps) in steps::blocks(program) {
        for ([_, stored], _) in steps.iter().filter_map(|step| steps::ranges(&step.action)) {
            let is_received = |resolved: &ResolvedChunk| {
                (resolved.owner, resolved.buffer_type) == (receiver, BufferType::Packets)
            };
            let received = steps::resolve(program, stored).filter(is_received);
            senders.extend(received.map(|resolved| (resolved.chunk, rank)));
        }
    }
    senders
}

impl Compiler<'_> {
    /// Returns the address of a chunk range whose owner's workspace is at `workspace`.
    fn address_in(
        &self,
        workspace: u64,
        ResolvedChunk { owner, buffer_type, chunk }: ResolvedChunk,
    ) -> CodeWord {
        let (layout, code_word) =
            (self.target.layout, CodeWord { chunks: chunk, ..CodeWord::zeroed() });
        let (double_buffer, chunks) = match (buffer_type, self.target.staging) {
            (BufferType::Scratch, _) => (layout.scratch, chunk),
            (BufferType::Packets, _) => (layout.packets, 2 * chunk),
            _ if owner == self.target.rank => {
                return CodeWord { var: Var::LOCAL.plus(buffer_type as u32), ..code_word };
            }
            (_, Some(staging)) => {
                return CodeWord { value: workspace + staging[buffer_type as usize], ..code_word };
            }
            (_, None) => {
                return CodeWord {
                    var: Var::PEERS.plus(2 * owner + buffer_type as u32),
                    ..code_word
                };
            }
        };
        CodeWord {
            value: workspace + double_buffer.start,
            chunks,
            stride: double_buffer.stride,
            ..code_word
        }
    }

    fn address(&self, resolved: ResolvedChunk) -> CodeWord {
        self.address_in(self.workspace(resolved.owner), resolved)
    }

    /// Resolves a range of one rank, or this rank's copy of a switch group's range.
    fn resolve_local(&self, range: &ChunkRef) -> ResolvedChunk {
        let owner = if let Owner::Rank(rank) = range.owner { rank } else { self.target.rank };
        let (buffer_type, first) = self.program.resolve_alias(owner, range.buffer_type);
        ResolvedChunk { owner, buffer_type, chunk: first + range.chunk }
    }

    fn operands(&mut self, ranges: &[ChunkRef], are_sources: bool) -> Vec<CodeWord> {
        let program = self.program;
        let operand = |resolved: ResolvedChunk| {
            let code_word = self.address(resolved);
            if resolved.buffer_type != BufferType::Packets {
                return code_word;
            }
            let code_word = CodeWord { value: code_word.value | IS_PACKETS, ..code_word };
            let sender = self.senders.range(..=resolved.chunk).next_back().map(|(_, &rank)| rank);
            if are_sources {
                self.with_wait_id(code_word, 0, sender.filter(|&rank| rank != self.target.rank))
            } else {
                code_word
            }
        };
        steps::resolve(program, ranges).map(operand).collect()
    }

    /// Returns the unicast instruction that reduces the sources into the destinations.
    fn fold(
        &mut self,
        [sources, destinations]: [&[ChunkRef]; 2],
        extent: Extent,
        reduction: Reduction,
    ) -> Instruction {
        let has_packets = sources
            .iter()
            .chain(destinations)
            .any(|range| range.buffer_type == BufferType::Packets);
        let mut inst = Instruction {
            opcode: Opcode::MOVE_PLAIN,
            flags: self.move_flags,
            header: CodeWord { var: Var::OPERATORS.plus(reduction as u32), ..CodeWord::zeroed() },
            span: span(extent, self.unit),
            sources: self.operands(sources, true),
            destinations: self.operands(destinations, false),
        };
        if let (true, Some(&last)) = (has_packets, inst.sources.last()) {
            let terms = inst.sources.len();
            inst.sources.resize(padded_sources(terms), last);
            inst.opcode = Opcode::MOVE_PACKETS;
            inst.flags |= self.packet_flags | (terms as u32) << flags::TERMS_SHIFT;
        }
        inst
    }

    pub(super) fn move_step(&mut self, data: &Move) {
        let mut inst = self.fold([&data.sources, &data.destinations], data.extent, data.reduction);
        if let Some(nvls_move) = self.nvls_move(data, &inst) {
            inst.flags |= nvls_move.flags;
            self.assembler.push(nvls_move);
        }
        self.assembler.push(inst);
    }

    /// Returns the same move as a `multimem` instruction, if NVLS can perform it. Moves with
    /// packets never qualify: `multimem` moves each word separately, so a flag could overtake its
    /// data.
    fn nvls_move(&self, data: &Move, unicast: &Instruction) -> Option<Instruction> {
        let (multicast, &[from], &[to]) =
            (self.target.multicast?, &data.sources[..], &data.destinations[..])
        else {
            return None;
        };
        let members = |range: &ChunkRef| {
            steps::resolve(self.program, slice::from_ref(range)).collect::<Vec<_>>()
        };
        // A multicast address needs the range to be at the same offset on every rank.
        let is_multicast = |range: &ChunkRef| {
            let (members, own) = (members(range), self.resolve_local(range));
            members.len() == self.program.ranks.len()
                && members.iter().all(|resolved| resolved.chunk == own.chunk)
        };
        let ([loads, stores], ends) =
            ([&from, &to].map(is_multicast), [&from, &to].map(|range| self.resolve_local(range)));
        let fits = unicast.opcode == Opcode::MOVE_PLAIN
            && (loads || stores)
            && if loads { data.reduction == Reduction::Sum } else { members(&from).len() == 1 }
            && (stores || members(&to).len() == 1);
        let operand = |resolved: ResolvedChunk, is_multicast: bool, fences: bool| {
            let code_word = match is_multicast {
                false => self.address(resolved),
                true if !resolved.is_callers() => self.address_in(multicast, resolved),
                true => CodeWord {
                    var: Var::MULTICAST.plus(resolved.buffer_type as u32),
                    ..self.address(resolved)
                },
            };
            CodeWord { args: [u32::from(is_multicast) | u32::from(fences) << 1, 0], ..code_word }
        };
        let crosses = loads != stores
            && (ends[0].buffer_type, ends[0].chunk) == (ends[1].buffer_type, ends[1].chunk);
        fits.then(|| Instruction {
            opcode: Opcode::MOVE_NVLS,
            flags: unicast.flags | if loads { flags::NVLS_REDUCE } else { flags::NVLS_STORE },
            sources: vec![operand(ends[0], loads, false)],
            destinations: vec![operand(ends[1], stores, crosses)],
            ..*unicast
        })
    }

    pub(super) fn send(&mut self, &Transfer { from, to, extent, awaits_packets, .. }: &Transfer) {
        if awaits_packets {
            let inst = self.fold([&[from], &[]], extent, Reduction::Sum);
            self.assembler.push(inst);
        }
        let (from, to) = (self.resolve_local(&from), self.resolve_local(&to));
        let source = self.with_wait_id(
            self.address(from),
            (from.buffer_type == BufferType::Packets).into(),
            None,
        );
        self.assembler.push(Instruction {
            span: span(extent, self.unit),
            destinations: vec![CodeWord { args: [to.owner, 0], ..self.address(to) }],
            ..Instruction::new(Opcode::POST, vec![source])
        });
    }
}
