//! Compiles the steps that synchronise blocks.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Zeroable;
use warpweld_kernels::plan::{COUNTER_BYTES, CodeWord, Opcode, flags};
use warpweld_plan::program::{Action, Rank};

use super::compiler::Compiler;
use crate::ops::executor::bytecode::{Instruction, constant};
use crate::ops::executor::steps;
use crate::ops::executor::workspace::PlanLayout;

/// The largest number of counters in one instruction.
const MAX_COUNTERS: usize = 64;

/// A counter to signal: the offset of the local end, the peer, and the offset of the peer's end.
#[derive(Clone, Copy)]
struct SignalTarget {
    own: u64,
    peer: u32,
    far: u64,
    is_port: bool,
}

fn counter(start: u64, id: u32) -> u64 {
    start + u64::from(id) * COUNTER_BYTES
}

/// Returns, for each counter that this rank signals, whether several of its blocks do.
pub(super) fn contention(rank_program: &Rank, layout: &PlanLayout) -> BTreeMap<u64, bool> {
    let mut is_contended = BTreeMap::new();
    for steps in &rank_program.blocks {
        let used = steps::flatten(steps).flat_map(|step| {
            let (start, ids) = match &step.action {
                Action::Signal(ids) => (layout.channels, &ids[..]),
                Action::Release(ids) => (layout.semaphores, &ids[..]),
                _ => (0, &[][..]),
            };
            ids.iter().map(move |&id| counter(start, id))
        });
        for own in used.collect::<BTreeSet<_>>() {
            is_contended.entry(own).and_modify(|known| *known = true).or_insert(false);
        }
    }
    is_contended
}

/// Splits the ids into instructions. Each counter of an instruction gets its own thread, so none
/// may appear twice in one.
fn batches(mut ids: &[u32]) -> impl Iterator<Item = &[u32]> {
    std::iter::from_fn(move || {
        let most = ids.len().min(MAX_COUNTERS);
        let len = (0..most).find(|&index| ids[..index].contains(&ids[index])).unwrap_or(most);
        ids.split_off(..len).filter(|batch| !batch.is_empty())
    })
}

impl Compiler<'_> {
    fn add(&mut self, links: impl IntoIterator<Item = SignalTarget>) {
        let mut direct = Instruction {
            flags: self.signal_flags,
            ..Instruction::new(Opcode::SIGNAL, Vec::new())
        };
        let mut queued = Instruction::new(Opcode::POST, Vec::new());
        for SignalTarget { own, peer, far, is_port } in links {
            let to = constant(self.workspace(peer) + far);
            if is_port || self.target.domains.addresses[peer as usize].is_none() {
                queued.sources.push(self.with_wait_id(CodeWord::zeroed(), 0, None));
                queued.destinations.push(CodeWord { args: [peer, 0], ..to });
            } else {
                let is_shared = self.is_contended.get(&own) == Some(&true);
                let code_word = self.with_wait_id(to, own as u32 | u32::from(is_shared), None);
                // A shared counter gets an instruction of its own, so that no warp holds its turn
                // at one counter while it waits at another.
                if is_shared {
                    self.assembler.push(Instruction::new(Opcode::SIGNAL, vec![code_word]));
                } else {
                    direct.sources.push(code_word);
                }
            }
        }
        for inst in [direct, queued].into_iter().filter(|inst| !inst.sources.is_empty()) {
            self.assembler.push(inst);
        }
    }

    /// Waits on counters. Each is given as its offset, its initial value and the rank that signals
    /// it.
    fn take(&mut self, counters: impl IntoIterator<Item = (u64, u32, Option<u32>)>) {
        let own = self.workspace(self.target.rank);
        let with_wait_id =
            |(offset, initial, sender)| self.with_wait_id(constant(own + offset), initial, sender);
        let counters: Vec<_> = counters.into_iter().map(with_wait_id).collect();
        if !counters.is_empty() {
            self.assembler.push(Instruction::new(Opcode::WAIT, counters));
        }
    }

    pub(super) fn signal(&mut self, ids: &[u32]) {
        let (channels, start) = (&self.rank_program.channels, self.target.layout.channels);
        for batch in batches(ids) {
            self.add(batch.iter().filter_map(|&id| {
                let channel = channels[id as usize];
                let (own, far) = (counter(start, id), counter(start, channel.peer_end?));
                Some(SignalTarget { own, peer: channel.peer, far, is_port: channel.is_port })
            }));
        }
    }

    pub(super) fn wait(&mut self, ids: &[u32]) {
        let (channels, start) = (&self.rank_program.channels, self.target.layout.channels);
        for batch in batches(ids) {
            self.take(
                batch.iter().map(|&id| (counter(start, id), 0, Some(channels[id as usize].peer))),
            );
        }
    }

    pub(super) fn release(&mut self, ids: &[u32]) {
        let (peer, start) = (self.target.rank, self.target.layout.semaphores);
        let link = |own| SignalTarget { own, peer, far: own, is_port: false };
        batches(ids).for_each(|batch| self.add(batch.iter().map(|&id| link(counter(start, id)))));
    }

    pub(super) fn acquire(&mut self, ids: &[u32]) {
        for &id in ids {
            self.take([(
                counter(self.target.layout.semaphores, id),
                self.rank_program.semaphores[id as usize],
                None,
            )]);
        }
    }

    pub(super) fn barrier(&mut self, id: u32) {
        let address = self.workspace(self.target.rank) + counter(self.target.layout.barriers, id);
        let barrier =
            self.with_wait_id(constant(address), self.rank_program.barriers[id as usize], None);
        self.assembler.push(Instruction::new(Opcode::BARRIER, vec![barrier]));
    }

    /// One queue serves all port channels, so a flush waits for all of them.
    pub(super) fn flush(&mut self) {
        if self.target.has_proxy {
            let name = self.with_wait_id(CodeWord::zeroed(), 0, None);
            self.assembler.push(Instruction::new(Opcode::FLUSH, vec![name]));
        }
    }

    /// Compiles the epilogue of the last two calls before the flag wraps. Each rank clears the half
    /// of its packets that it has read, and the ranks that store there wait until it has.
    pub(super) fn clear_packets(&mut self) {
        let (rank, PlanLayout { clear_counters, packets, .. }) =
            (self.target.rank, self.target.layout);
        if packets.stride == 0 {
            return;
        }
        let (own, pairs) = (self.workspace(rank), &self.accesses.sends_packets);
        self.assembler.push(Instruction {
            flags: flags::SKIPPED_ON_WRAP,
            ..Instruction::new(Opcode::END, Vec::new())
        });
        self.assembler.push(Instruction {
            span: CodeWord { args: bytemuck::cast(packets.stride), ..CodeWord::zeroed() },
            destinations: vec![CodeWord {
                stride: packets.stride,
                ..constant(own + packets.start)
            }],
            ..Instruction::new(
                Opcode::CLEAR_PACKETS,
                vec![constant(own + counter(clear_counters, rank))],
            )
        });
        let far = counter(clear_counters, rank);
        let senders = pairs.iter().filter(|pair| pair.1 == rank).map(|pair| pair.0);
        self.add(senders.map(|peer| SignalTarget {
            own: counter(clear_counters, peer),
            peer,
            far,
            is_port: false,
        }));
        let receivers = pairs.iter().filter(|pair| pair.0 == rank).map(|pair| pair.1);
        self.take(receivers.map(|peer| (counter(clear_counters, peer), 0, Some(peer))));
    }
}
