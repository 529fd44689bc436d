//! Extends the proof for one round of each pipeline to any number of rounds.
//!
//! The induction needs three conditions, which the usual pipelines meet.
//!
//! 1. Pipelined steps that conflict on a byte reach it in rounds of the same number.
//! 2. The two ends of a channel or semaphore, and the blocks at a barrier, go through pipelines with
//!    equally many rounds and equally many uses in each, and no wait needs a later round's signal.
//! 3. No cycle of waits passes through anything outside the pipelines.
//!
//! By the second condition, a happens-before chain that exists in one round exists in every round.
//! A chain that leaves or enters a pipeline follows the block's program order through the other
//! rounds. By the first condition, conflicting accesses need no other chains, so every byte has the
//! same history as with one round. A cycle of waits that stays inside pipelines steps back one
//! round each time, and so ends at the first round. The third condition rules out every other
//! deadlock.

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

use super::memory::ShadowMemory;
use super::sizes::gcd;
use super::trace::Trace;
use crate::program::{Action, BufferType, Pipeline};

/// Returns whether a plan that has passed with this one-round trace passes at every size.
pub(super) fn holds(trace: &Trace, memory: &ShadowMemory) -> bool {
    let mut proof = Proof::new(trace);
    proof.link_packets(memory);
    proof.are_slices_alike()
        && proof.are_shares_alike()
        && proof.link_counters()
        && proof.link_barriers()
        && proof.are_cycles_inside()
}

/// The uses that one pipeline of a block makes of a counter or a barrier.
#[derive(PartialEq)]
struct PipelineUses {
    /// The block has `start` uses before the pipeline, and `len` uses in each round.
    start: usize,
    len: usize,
    /// The number of rounds per byte of a chunk, as a fraction in lowest terms.
    rate: (u64, u64),
}

struct Proof<'a> {
    trace: &'a Trace<'a>,
    /// For each event, the pipeline that holds it, with that pipeline's first event.
    pipelines: Vec<Option<(usize, &'a Pipeline)>>,
    /// The wait-for graph, in which an edge leads from a node to the node that waits for it. A
    /// node's weight says whether it is inside a pipeline. The first nodes are the events.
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

    /// Returns whether the rounds cover every range, and each chunk that a pipeline stores to is
    /// sliced in only one way.
    fn are_slices_alike(&self) -> bool {
        // Each chunk's entry holds its first slicing, whether another slicing differs, and whether
        // it is stored to.
        let mut chunks = BTreeMap::new();
        for (event, pipeline) in self.trace.events.iter().zip(&self.pipelines) {
            let Some((_, pipeline)) = pipeline else { continue };
            let (extent, (sources, destinations)) = (event.action().extent(), event.ranges());
            if extent.chunks > pipeline.chunks || (extent.shares > 1 && extent.chunks > 1) {
                return false;
            }
            for (ranges, is_store) in [(sources, false), (destinations, true)] {
                for first in ranges.iter().flat_map(|range| self.trace.segments(range)) {
                    for chunk in 0..extent.chunks {
                        let slicing = (chunk, pipeline.unit);
                        let (known, differs, is_stored) = chunks
                            .entry(first + chunk * self.trace.segments_per_chunk)
                            .or_insert((slicing, false, false));
                        *differs |= *known != slicing;
                        *is_stored |= is_store;
                    }
                }
            }
        }
        !chunks.values().any(|&(_, differs, is_stored)| differs && is_stored)
    }

    /// Inside a pipeline a share is cut from one round's slice, and outside it is cut from the
    /// whole range. With one round those are the same bytes, so that round proves nothing about a
    /// plan that has both.
    fn are_shares_alike(&self) -> bool {
        let events = self.trace.events.iter().zip(&self.pipelines);
        let shared = events.filter(|(event, _)| event.action().extent().shares > 1);
        let mut units = shared.map(|(_, at)| at.map(|(_, pipeline)| pipeline.unit));
        units.next().is_none_or(|first| units.all(|unit| unit == first))
    }

    /// Groups these events by pipeline. Returns `None` if they belong to several blocks.
    fn pipeline_uses(&self, events: &[usize]) -> Option<Vec<PipelineUses>> {
        let thread = |event: usize| self.trace.events[event].thread;
        if events.iter().any(|&event| thread(event) != thread(events[0])) {
            return None;
        }
        let first = |event: usize| self.pipelines[event].map(|(first, _)| first);
        let (mut pipeline_uses, mut start) = (Vec::new(), 0);
        for uses in events.chunk_by(|&a, &b| first(a) == first(b)) {
            if let Some((_, &Pipeline { unit, chunks, .. })) = self.pipelines[uses[0]] {
                let common = gcd(unit, chunks.into());
                let rate = (u64::from(chunks) / common, unit / common);
                pipeline_uses.push(PipelineUses { start, len: uses.len(), rate });
            }
            start += uses.len();
        }
        Some(pipeline_uses)
    }

    /// Links each take to the add that it needs. Returns false unless both sides advance at the
    /// same rate.
    fn link_counters(&mut self) -> bool {
        let trace = self.trace;
        let mut counters = BTreeMap::<usize, (usize, [Vec<usize>; 2])>::new();
        for (index, event) in trace.events.iter().enumerate() {
            for &id in event.action().ids() {
                let Some(counter) = trace.counter(event, id) else { continue };
                let (initial, [adds, takes]) = counters.entry(counter).or_default();
                if let Action::Acquire(_) = event.action() {
                    let rank = &trace.program.ranks[event.location.rank as usize];
                    *initial = rank.semaphores[id as usize] as usize;
                }
                let is_take = matches!(event.action(), Action::Wait(_) | Action::Acquire(_));
                if is_take { takes } else { adds }.push(index);
            }
        }
        for (initial, [adds, takes]) in counters.into_values() {
            let Some((added, taken)) = self.pipeline_uses(&adds).zip(self.pipeline_uses(&takes))
            else {
                // Several blocks share one end, so any take may need any add.
                if adds.iter().chain(&takes).any(|&event| self.pipelines[event].is_some()) {
                    return false;
                }
                let count = self.node(false);
                self.link(adds, count);
                takes.into_iter().for_each(|take| self.link([count], take));
                continue;
            };
            let keeps_up = |(add, take): (&PipelineUses, &PipelineUses)| {
                (add.len, add.rate) == (take.len, take.rate) && add.start + initial >= take.start
            };
            if added.len() != taken.len() || !added.iter().zip(&taken).all(keeps_up) {
                return false;
            }
            for (nth, &take) in takes.iter().enumerate() {
                let needed = nth.checked_sub(initial);
                self.link(needed.map(|add| adds[add]), take);
                // With one round, an add before the pipeline serves this take. With enough rounds,
                // an earlier round of that pipeline serves it.
                let begun = taken.partition_point(|uses| uses.start <= nth);
                let latest = added[..begun].last().filter(|uses| needed < Some(uses.start));
                self.link(latest.map(|uses| adds[uses.start + uses.len - 1]), take);
            }
        }
        true
    }

    /// Links the blocks at each use of a barrier. Returns false unless they all arrive in the same
    /// rounds.
    fn link_barriers(&mut self) -> bool {
        let mut barriers = BTreeMap::<_, BTreeMap<u32, Vec<usize>>>::new();
        for (index, event) in self.trace.events.iter().enumerate() {
            if let Action::Barrier(id) = event.action() {
                let blocks = barriers.entry((event.location.rank, id)).or_default();
                blocks.entry(event.thread).or_default().push(index);
            }
        }
        for blocks in barriers.into_values() {
            let blocks: Vec<_> = blocks.into_values().collect();
            let pipeline_uses = self.pipeline_uses(&blocks[0]);
            if blocks.iter().any(|visits| self.pipeline_uses(visits) != pipeline_uses) {
                return false;
            }
            for (nth, &first) in blocks[0].iter().enumerate() {
                let arrival = self.node(self.pipelines[first].is_some());
                for visits in &blocks {
                    self.link(self.previous[visits[nth]], arrival);
                    self.link([arrival], visits[nth]);
                }
            }
        }
        true
    }

    fn link_packets(&mut self, memory: &ShadowMemory) {
        let trace = self.trace;
        for (index, event) in trace.events.iter().enumerate() {
            let ranges =
                event.ranges().0.iter().filter(|range| range.buffer_type == BufferType::Packets);
            for first in ranges.flat_map(|range| trace.segments(range)) {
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
