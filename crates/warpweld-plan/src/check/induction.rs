//! Extends what was proved of one round of each pipeline to any number of rounds.
//!
//! That takes three conditions, which the usual pipelines meet.
//!
//! 1. Pipelined steps that conflict on a byte reach it in rounds of the same number.
//! 2. The two ends of a channel or semaphore, and the blocks at a barrier, go through pipelines with
//!    equally many rounds and equally many uses in each, and no wait needs a later round's signal.
//! 3. No cycle of waits passes through anything outside the pipelines.
//!
//! By the second, a chain of order that one round has is there in every round. A chain that leaves a
//! pipeline, or enters one, follows the block's own order through the other rounds. By the first,
//! those are all the chains that conflicts need, so every byte has the history that it has with one
//! round. A cycle of waits that stays inside pipelines steps back a round each time, and so ends at
//! the first. The third condition rules out every other deadlock.

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::memory::Memory;
use super::sizes::gcd;
use super::trace::Trace;
use crate::program::{Action, Area, Pipeline};

/// Whether a plan that has passed this trace, which is of one round, passes at every size.
pub(super) fn holds(trace: &Trace, memory: &Memory) -> bool {
    let mut proof = Proof::new(trace);
    proof.link_packets(memory);
    proof.are_slices_alike()
        && proof.are_shares_alike()
        && proof.link_counters()
        && proof.link_barriers()
        && proof.are_cycles_inside()
}

/// One pipeline's part of a block's uses of a counter or barrier.
#[derive(PartialEq)]
struct Stretch {
    /// Uses before it, and uses in each round.
    start: usize,
    len: usize,
    /// Rounds for each byte of a chunk, as a fraction in lowest terms.
    pace: (u64, u64),
}

struct Proof<'a> {
    trace: &'a Trace<'a>,
    /// For each event, the pipeline that holds it, with that pipeline's first event.
    pipelines: Vec<Option<(usize, &'a Pipeline)>>,
    /// An edge leads to what waits for it. A node says whether it is inside a pipeline, and the first
    /// nodes are the events.
    waits: DiGraph<bool, ()>,
    /// For each event, the node that precedes it in its block.
    previous: Vec<Option<usize>>,
}

impl<'a> Proof<'a> {
    fn new(trace: &'a Trace<'a>) -> Self {
        let mut pipelines = Vec::new();
        for step in trace.program.steps() {
            match &step.action {
                Action::Pipeline(pipeline) => {
                    let first = pipelines.len();
                    pipelines.resize(first + pipeline.steps.len(), Some((first, pipeline)));
                }
                _ => pipelines.push(None),
            }
        }
        let mut proof = Self { trace, pipelines, waits: DiGraph::new(), previous: Vec::new() };
        for event in 0..trace.events.len() {
            proof.node(proof.pipelines[event].is_some());
        }
        for events in &trace.blocks {
            let mut previous = None;
            for event in events.start as usize..events.end as usize {
                if let Some((_, pipeline)) = proof.pipelines[event].filter(|at| at.0 == event) {
                    // A pipeline is entered once, and each round starts after the one before it.
                    let (entry, round) = (proof.node(false), proof.node(true));
                    proof.link(previous, entry);
                    proof.link([entry, event + pipeline.steps.len() - 1], round);
                    previous = Some(round);
                }
                proof.link(previous, event);
                proof.previous.push(previous.replace(event));
            }
        }
        proof
    }

    fn node(&mut self, is_inside: bool) -> usize {
        self.waits.add_node(is_inside).index()
    }

    fn link(&mut self, awaited: impl IntoIterator<Item = usize>, waiter: usize) {
        for node in awaited {
            self.waits.add_edge(NodeIndex::new(node), NodeIndex::new(waiter), ());
        }
    }

    /// Whether every run is covered, and each chunk that a pipeline stores to is sliced in one way.
    fn are_slices_alike(&self) -> bool {
        // For each chunk: how it was first sliced, whether also in another way, and whether stored to.
        let mut chunks = BTreeMap::new();
        for (event, pipeline) in self.trace.events.iter().zip(&self.pipelines) {
            let Some((_, pipeline)) = pipeline else { continue };
            let (extent, (sources, destinations)) = (event.action().extent(), event.runs());
            if extent.chunks > pipeline.chunks || (extent.shares > 1 && extent.chunks > 1) {
                return false;
            }
            for (runs, is_store) in [(sources, false), (destinations, true)] {
                for first in runs.iter().flat_map(|run| self.trace.cells(run)) {
                    for place in 0..extent.chunks {
                        let slicing = (place, pipeline.unit);
                        let (known, differs, is_stored) = chunks
                            .entry(first + place * self.trace.pieces)
                            .or_insert((slicing, false, false));
                        *differs |= *known != slicing;
                        *is_stored |= is_store;
                    }
                }
            }
        }
        !chunks.values().any(|&(_, differs, is_stored)| differs && is_stored)
    }

    /// A share in a pipeline is cut from a slice, and one outside from the whole run. With one round
    /// those are the same bytes, so that round proves nothing about a plan that has both.
    fn are_shares_alike(&self) -> bool {
        let events = self.trace.events.iter().zip(&self.pipelines);
        let shared = events.filter(|(event, _)| event.action().extent().shares > 1);
        let mut units = shared.map(|(_, at)| at.map(|(_, pipeline)| pipeline.unit));
        units.next().is_none_or(|first| units.all(|unit| unit == first))
    }

    /// The pipelines that these events are in, or `None` if they are of several blocks.
    fn stretches(&self, events: &[usize]) -> Option<Vec<Stretch>> {
        let thread = |event: usize| self.trace.events[event].thread;
        if events.iter().any(|&event| thread(event) != thread(events[0])) {
            return None;
        }
        let first = |event: usize| self.pipelines[event].map(|(first, _)| first);
        let (mut stretches, mut start) = (Vec::new(), 0);
        for uses in events.chunk_by(|&a, &b| first(a) == first(b)) {
            if let Some((_, &Pipeline { unit, chunks, .. })) = self.pipelines[uses[0]] {
                let common = gcd(unit, chunks.into());
                let pace = (u64::from(chunks) / common, unit / common);
                stretches.push(Stretch { start, len: uses.len(), pace });
            }
            start += uses.len();
        }
        Some(stretches)
    }

    /// Links each take to the add that it needs. Fails unless both sides keep in step.
    fn link_counters(&mut self) -> bool {
        let trace = self.trace;
        let mut counters = BTreeMap::<usize, (usize, [Vec<usize>; 2])>::new();
        for (index, event) in trace.events.iter().enumerate() {
            for &id in event.action().ids() {
                let Some(counter) = trace.counter(event, id) else { continue };
                let (initial, [adds, takes]) = counters.entry(counter).or_default();
                if let Action::Acquire(_) = event.action() {
                    let rank = &trace.program.ranks[event.site.rank as usize];
                    *initial = rank.semaphores[id as usize] as usize;
                }
                let is_take = matches!(event.action(), Action::Wait(_) | Action::Acquire(_));
                if is_take { takes } else { adds }.push(index);
            }
        }
        for (initial, [adds, takes]) in counters.into_values() {
            let Some((added, taken)) = self.stretches(&adds).zip(self.stretches(&takes)) else {
                // Several blocks share one end, so any take may need any add.
                if adds.iter().chain(&takes).any(|&event| self.pipelines[event].is_some()) {
                    return false;
                }
                let count = self.node(false);
                self.link(adds, count);
                takes.into_iter().for_each(|take| self.link([count], take));
                continue;
            };
            let keeps_up = |(add, take): (&Stretch, &Stretch)| {
                (add.len, add.pace) == (take.len, take.pace) && add.start + initial >= take.start
            };
            if added.len() != taken.len() || !added.iter().zip(&taken).all(keeps_up) {
                return false;
            }
            for (turn, &take) in takes.iter().enumerate() {
                let needed = turn.checked_sub(initial);
                self.link(needed.map(|add| adds[add]), take);
                // A take that one round serves from before a pipeline is, with enough rounds,
                // served by an earlier round of that pipeline.
                let begun = taken.partition_point(|stretch| stretch.start <= turn);
                let latest = added[..begun].last().filter(|stretch| needed < Some(stretch.start));
                self.link(latest.map(|stretch| adds[stretch.start + stretch.len - 1]), take);
            }
        }
        true
    }

    /// Links the blocks at each meeting. Fails unless they all meet in the same rounds.
    fn link_barriers(&mut self) -> bool {
        let mut barriers = BTreeMap::<_, BTreeMap<u32, Vec<usize>>>::new();
        for (index, event) in self.trace.events.iter().enumerate() {
            if let Action::Barrier(id) = event.action() {
                let blocks = barriers.entry((event.site.rank, id)).or_default();
                blocks.entry(event.thread).or_default().push(index);
            }
        }
        for blocks in barriers.into_values() {
            let blocks: Vec<_> = blocks.into_values().collect();
            let stretches = self.stretches(&blocks[0]);
            if blocks.iter().any(|visits| self.stretches(visits) != stretches) {
                return false;
            }
            for (turn, &first) in blocks[0].iter().enumerate() {
                let meeting = self.node(self.pipelines[first].is_some());
                for visits in &blocks {
                    self.link(self.previous[visits[turn]], meeting);
                    self.link([meeting], visits[turn]);
                }
            }
        }
        true
    }

    fn link_packets(&mut self, memory: &Memory) {
        let trace = self.trace;
        for (index, event) in trace.events.iter().enumerate() {
            let runs = event.runs().0.iter().filter(|run| run.area == Area::Packets);
            for first in runs.flat_map(|run| trace.cells(run)) {
                let writers = event.span.clone().filter_map(|offset| memory.writer(first + offset));
                self.link(writers.map(|writer| writer as usize), index);
            }
        }
    }

    fn are_cycles_inside(&self) -> bool {
        let is_inside = |nodes: &Vec<NodeIndex>| nodes.iter().all(|&node| self.waits[node]);
        kosaraju_scc(&self.waits).iter().filter(|nodes| nodes.len() > 1).all(is_inside)
    }
}
