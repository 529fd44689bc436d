//! The steps that order blocks.

use std::collections::{BTreeMap, BTreeSet};

use bytemuck::Zeroable;
use warpweld_kernels::plan::{COUNTER_BYTES, CodeWord, Opcode, flags};
use warpweld_plan::program::{Action, Rank};

use super::Compiler;
use crate::ops::executor::layout::PlanLayout;
use crate::ops::executor::pages::{Code, constant};
use crate::ops::executor::survey;

/// The most counters in one step.
const MOST_COUNTERS: usize = 64;

/// A counter to add to, with offsets in the workspaces.
#[derive(Clone, Copy)]
struct Link {
    own: u64,
    peer: u32,
    far: u64,
    is_port: bool,
}

fn counter(start: u64, id: u32) -> u64 {
    start + u64::from(id) * COUNTER_BYTES
}

pub(super) fn contention(part: &Rank, layout: &PlanLayout) -> BTreeMap<u64, bool> {
    let mut is_contended = BTreeMap::new();
    for steps in &part.blocks {
        let used = survey::flat(steps).flat_map(|step| {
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

/// A thread takes each counter of a step, so none may come twice in it.
fn batches(mut ids: &[u32]) -> impl Iterator<Item = &[u32]> {
    std::iter::from_fn(move || {
        let most = ids.len().min(MOST_COUNTERS);
        let len = (0..most).find(|&index| ids[..index].contains(&ids[index])).unwrap_or(most);
        ids.split_off(..len).filter(|batch| !batch.is_empty())
    })
}

impl Compiler<'_> {
    fn add(&mut self, links: impl IntoIterator<Item = Link>) {
        let mut direct = Code { flags: self.signal_flags, ..Code::new(Opcode::SIGNAL, Vec::new()) };
        let mut queued = Code::new(Opcode::POST, Vec::new());
        for Link { own, peer, far, is_port } in links {
            let to = constant(self.workspace(peer) + far);
            if is_port || self.setting.islands.addresses[peer as usize].is_none() {
                queued.sources.push(self.named(CodeWord::zeroed(), 0, None));
                queued.destinations.push(CodeWord { args: [peer, 0], ..to });
            } else {
                let is_shared = self.is_contended.get(&own) == Some(&true);
                let cell = self.named(to, own as u32 | u32::from(is_shared), None);
                // Alone, so that no warp holds its turn at one counter while it waits at another.
                if is_shared {
                    self.pages.push(Code::new(Opcode::SIGNAL, vec![cell]));
                } else {
                    direct.sources.push(cell);
                }
            }
        }
        for code in [direct, queued].into_iter().filter(|code| !code.sources.is_empty()) {
            self.pages.push(code);
        }
    }

    /// Each counter comes with what it starts with, and the rank that adds to it.
    fn take(&mut self, counters: impl IntoIterator<Item = (u64, u32, Option<u32>)>) {
        let own = self.workspace(self.setting.rank);
        let named = |(offset, initial, sender)| self.named(constant(own + offset), initial, sender);
        let counters: Vec<_> = counters.into_iter().map(named).collect();
        if !counters.is_empty() {
            self.pages.push(Code::new(Opcode::WAIT, counters));
        }
    }

    pub(super) fn signal(&mut self, ids: &[u32]) {
        let (channels, start) = (&self.part.channels, self.setting.layout.channels);
        for batch in batches(ids) {
            self.add(batch.iter().filter_map(|&id| {
                let channel = channels[id as usize];
                let (own, far) = (counter(start, id), counter(start, channel.far_end?));
                Some(Link { own, peer: channel.peer, far, is_port: channel.is_port })
            }));
        }
    }

    pub(super) fn wait(&mut self, ids: &[u32]) {
        let (channels, start) = (&self.part.channels, self.setting.layout.channels);
        for batch in batches(ids) {
            self.take(
                batch.iter().map(|&id| (counter(start, id), 0, Some(channels[id as usize].peer))),
            );
        }
    }

    pub(super) fn release(&mut self, ids: &[u32]) {
        let (peer, start) = (self.setting.rank, self.setting.layout.semaphores);
        let link = |own| Link { own, peer, far: own, is_port: false };
        batches(ids).for_each(|batch| self.add(batch.iter().map(|&id| link(counter(start, id)))));
    }

    pub(super) fn acquire(&mut self, ids: &[u32]) {
        for &id in ids {
            self.take([(
                counter(self.setting.layout.semaphores, id),
                self.part.semaphores[id as usize],
                None,
            )]);
        }
    }

    pub(super) fn barrier(&mut self, id: u32) {
        let address = self.workspace(self.setting.rank) + counter(self.setting.layout.barriers, id);
        let barrier = self.named(constant(address), self.part.barriers[id as usize], None);
        self.pages.push(Code::new(Opcode::BARRIER, vec![barrier]));
    }

    /// One queue serves all channels, so this waits for them all.
    pub(super) fn flush(&mut self) {
        if self.setting.has_proxy {
            let name = self.named(CodeWord::zeroed(), 0, None);
            self.pages.push(Code::new(Opcode::FLUSH, vec![name]));
        }
    }

    /// What follows the last two calls before the flag wraps: each rank clears the half that it has
    /// read, and those that store there wait until it has.
    pub(super) fn clear_packets(&mut self) {
        let (rank, PlanLayout { sweeps, packets, .. }) = (self.setting.rank, self.setting.layout);
        if packets.stride == 0 {
            return;
        }
        let (own, pairs) = (self.workspace(rank), &self.survey.sends_packets);
        self.pages
            .push(Code { flags: flags::SKIPPED_ON_WRAP, ..Code::new(Opcode::END, Vec::new()) });
        self.pages.push(Code {
            span: CodeWord { args: bytemuck::cast(packets.stride), ..CodeWord::zeroed() },
            destinations: vec![CodeWord {
                stride: packets.stride,
                ..constant(own + packets.start)
            }],
            ..Code::new(Opcode::CLEAR_PACKETS, vec![constant(own + counter(sweeps, rank))])
        });
        let far = counter(sweeps, rank);
        let senders = pairs.iter().filter(|pair| pair.1 == rank).map(|pair| pair.0);
        self.add(senders.map(|peer| Link {
            own: counter(sweeps, peer),
            peer,
            far,
            is_port: false,
        }));
        let receivers = pairs.iter().filter(|pair| pair.0 == rank).map(|pair| pair.1);
        self.take(receivers.map(|peer| (counter(sweeps, peer), 0, Some(peer))));
    }
}
