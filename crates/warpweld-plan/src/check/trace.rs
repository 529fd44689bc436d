//! One call at one size: pipelines unrolled, and memory cut into cells that no step divides.
//!
//! Runs start on chunks, so data never changes its place within a chunk. Every chunk is therefore
//! cut at the same places, into pieces, and a cell is one piece of one chunk.

use std::ops::Range;
use std::slice;

use super::budget::Budget;
use super::location::Site;
use super::sizes::Size;
use crate::error::Result;
use crate::program::{Action, Area, Program, Run};

/// Bytes that following a call takes for each event, cell, access to a cell, and signal or wait.
const EVENT_BYTES: u64 = 160;
const CELL_BYTES: u64 = 48;
const ACCESS_BYTES: u64 = 48;
const COUNT_BYTES: u64 = 200;

const AREAS: [Area; 4] = [Area::Input, Area::Output, Area::Scratch, Area::Packets];

pub(super) struct Trace<'a> {
    pub program: &'a Program,
    /// Block by block, each in its own order.
    pub events: Vec<Event<'a>>,
    /// The events of each block of each rank.
    pub blocks: Vec<Range<u32>>,
    /// Cells in a chunk.
    pub pieces: u32,
    is_cautious: bool,
    /// The chunk of a rank's memory at which each area starts, and last the chunks in all.
    starts: [u32; 5],
    /// Each rank's first counter, and last the counters in all. Channels come before semaphores.
    counters: Vec<u32>,
}

/// A step, in one round.
pub(super) struct Event<'a> {
    pub site: Site<'a>,
    /// Its block's place in [`Trace::blocks`].
    pub thread: u32,
    /// The cells that it touches, counted from the start of each run.
    pub span: Range<u32>,
}

impl<'a> Event<'a> {
    pub fn action(&self) -> &'a Action {
        &self.site.step.action
    }

    /// What it reads and what it stores.
    pub fn runs(&self) -> (&'a [Run], &'a [Run]) {
        self.action().runs()
    }
}

impl<'a> Trace<'a> {
    pub fn unroll(program: &'a Program, size: Size, budget: &mut Budget) -> Result<Self> {
        let mut trace = Self::empty(program, size.is_cautious);
        let mut edges = Vec::new();
        for (rank, part) in (0..).zip(&program.ranks) {
            for (block, steps) in (0..).zip(&part.blocks) {
                let first = trace.events.len() as u32;
                for step in steps {
                    let site = Site { rank, block, pipeline: None, step };
                    trace.push_rounds(site, size, &mut edges, budget)?;
                }
                trace.blocks.push(first..trace.events.len() as u32);
            }
        }
        budget.hold(trace.blocks.len() as u64, EVENT_BYTES)?;
        budget.hold(trace.counter_count() as u64, COUNT_BYTES)?;
        let barriers = program.ranks.iter().map(|rank| rank.barriers.len() as u64).sum();
        budget.hold(barriers, CELL_BYTES)?;
        trace.cut(&edges, size.chunk_bytes, budget)?;
        Ok(trace)
    }

    fn empty(program: &'a Program, is_cautious: bool) -> Self {
        let mut starts = [0; 5];
        for (index, area) in AREAS.into_iter().enumerate() {
            let is_real = program.home(0, area).0 == area;
            starts[index + 1] = starts[index] + if is_real { program.chunks[index] } else { 0 };
        }
        let mut counters = vec![0];
        for (rank, part) in program.ranks.iter().enumerate() {
            counters.push(counters[rank] + (part.channels.len() + part.semaphores.len()) as u32);
        }
        Self {
            program,
            events: Vec::new(),
            blocks: Vec::new(),
            pieces: 1,
            is_cautious,
            starts,
            counters,
        }
    }

    /// Adds the events of a step, and to `edges` the bytes of its runs that each one touches.
    fn push_rounds(
        &mut self,
        site: Site<'a>,
        size: Size,
        edges: &mut Vec<Range<u64>>,
        budget: &mut Budget,
    ) -> Result<()> {
        let bytes_of = |chunks: u32| u64::from(chunks) * size.chunk_bytes;
        let (steps, pipeline, unit, rounds) = match &site.step.action {
            Action::Pipeline(pipeline) => {
                let unit = size.unit_bytes(pipeline.unit);
                let rounds = bytes_of(pipeline.chunks).div_ceil(unit);
                (&pipeline.steps[..], site.step.op.or(Some(0)), unit, rounds)
            }
            _ => (slice::from_ref(site.step), None, u64::MAX, 1),
        };
        budget.hold(rounds.saturating_mul(steps.len().max(1) as u64), EVENT_BYTES)?;
        for round in 0..rounds {
            for step in steps {
                let extent = step.action.extent();
                let named = step.action.ids().len() as u64;
                budget.hold(named, COUNT_BYTES)?;
                let bytes = bytes_of(extent.chunks);
                let start = bytes.min(round * unit);
                let share = extent.share_of(unit.min(bytes - start));
                edges.push(start + share.start..start + share.end);
                let (site, thread) = (Site { pipeline, step, ..site }, self.blocks.len() as u32);
                self.events.push(Event { site, thread, span: 0..0 });
            }
        }
        Ok(())
    }

    fn cut(&mut self, edges: &[Range<u64>], chunk_bytes: u64, budget: &mut Budget) -> Result<()> {
        let ends = edges.iter().flat_map(|bytes| [bytes.start, bytes.end]);
        let mut cuts: Vec<u64> = ends.map(|byte| byte % chunk_bytes).chain([0]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        self.pieces = cuts.len() as u32;
        let chunks = u64::from(self.starts[4]) * self.program.ranks.len() as u64;
        budget.hold(chunks * u64::from(self.pieces), CELL_BYTES)?;
        let cell = |byte: u64| {
            let piece = cuts.partition_point(|&cut| cut < byte % chunk_bytes);
            (byte / chunk_bytes) as u32 * self.pieces + piece as u32
        };
        for (event, bytes) in self.events.iter_mut().zip(edges) {
            event.span = cell(bytes.start)..cell(bytes.end);
            let (sources, destinations) = event.runs();
            budget.spend((sources.len() + destinations.len()) as u64)?;
            let runs = sources.iter().chain(destinations);
            let places: u64 = runs.map(|run| self.program.owners(&run.owner).len() as u64).sum();
            budget.hold(places * event.span.len() as u64, ACCESS_BYTES)?;
        }
        Ok(())
    }

    pub fn event(&self, index: u32) -> &Event<'a> {
        &self.events[index as usize]
    }

    /// Whether the packets at this offset of a run order their reader's later steps.
    pub fn is_reliable(&self, offset: u32) -> bool {
        !self.is_cautious || (offset + 1).is_multiple_of(self.pieces)
    }

    pub fn cell_count(&self) -> usize {
        self.program.ranks.len() * (self.starts[4] * self.pieces) as usize
    }

    /// The first cell of a chunk.
    pub fn cell(&self, rank: u32, area: Area, chunk: u32) -> u32 {
        let (area, first) = self.program.home(rank, area);
        (rank * self.starts[4] + self.starts[area as usize] + first + chunk) * self.pieces
    }

    /// The first cell of a run, on each rank that has it.
    pub fn cells(&self, run: &'a Run) -> impl Iterator<Item = u32> {
        self.program.owners(&run.owner).iter().map(|&rank| self.cell(rank, run.area, run.chunk))
    }

    /// The chunk that holds a cell, in words.
    pub fn describe(&self, cell: u32) -> String {
        let (rank, chunk) =
            (cell / self.pieces / self.starts[4], cell / self.pieces % self.starts[4]);
        let area = self.starts[1..].partition_point(|&end| end <= chunk);
        format!("chunk {} of rank {rank}'s {}", chunk - self.starts[area], AREAS[area])
    }

    pub fn counter_count(&self) -> usize {
        self.counters[self.program.ranks.len()] as usize
    }

    /// The counter that an event adds to or takes from, for one of the ids that it lists.
    pub fn counter(&self, event: &Event, id: u32) -> Option<usize> {
        let rank = event.site.rank;
        let channels = &self.program.ranks[rank as usize].channels;
        let (rank, index) = match event.action() {
            Action::Signal(_) => (channels[id as usize].peer, channels[id as usize].far_end?),
            Action::Wait(_) => (rank, id),
            Action::Release(_) | Action::Acquire(_) => (rank, channels.len() as u32 + id),
            _ => return None,
        };
        Some((self.counters[rank as usize] + index) as usize)
    }

    /// What an event waits on or adds to, in words.
    pub fn describe_counter(&self, event: &Event, id: u32) -> String {
        if matches!(event.action(), Action::Release(_) | Action::Acquire(_)) {
            return format!("semaphore {id}");
        }
        let channel = self.program.ranks[event.site.rank as usize].channels[id as usize];
        let kind = if channel.is_port { "port" } else { "memory" };
        format!("a {kind} channel with rank {}", channel.peer)
    }
}
