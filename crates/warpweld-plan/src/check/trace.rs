//! The events of one call at one size. Pipelines are unrolled, and memory is cut into *segments*,
//! which every step accesses whole or not at all.
//!
//! Ranges start at chunk boundaries, so data never changes its offset within a chunk. Every chunk
//! is therefore cut at the same offsets.

use std::ops::Range;
use std::slice;

use super::budget::Budget;
use super::location::OpLocation;
use super::sizes::Size;
use crate::error::Result;
use crate::program::{Action, BufferType, ChunkRef, Program};

/// The checker's approximate memory for each event, segment, access to a segment, and signal or
/// wait.
const EVENT_BYTES: u64 = 160;
const SEGMENT_BYTES: u64 = 48;
const ACCESS_BYTES: u64 = 48;
const COUNT_BYTES: u64 = 200;

const BUFFER_TYPES: [BufferType; 4] =
    [BufferType::Input, BufferType::Output, BufferType::Scratch, BufferType::Packets];

pub(super) struct Trace<'a> {
    pub program: &'a Program,
    /// The events of all blocks, block by block and in program order.
    pub events: Vec<Event<'a>>,
    /// The events of each block of each rank.
    pub blocks: Vec<Range<u32>>,
    /// The number of segments in a chunk.
    pub segments_per_chunk: u32,
    is_conservative: bool,
    /// The chunk at which each buffer starts in a rank's memory. The last entry is the total.
    starts: [u32; 5],
    /// The index of each rank's first counter. The last entry is the total. Channels come before
    /// semaphores.
    counters: Vec<u32>,
}

/// One execution of a step. A step in a pipeline has an event for each round.
pub(super) struct Event<'a> {
    pub location: OpLocation<'a>,
    /// The index of the event's block in [`Trace::blocks`].
    pub thread: u32,
    /// The segments that the event touches, counted from the start of each range.
    pub span: Range<u32>,
}

impl<'a> Event<'a> {
    pub fn action(&self) -> &'a Action {
        &self.location.step.action
    }

    /// Returns the ranges that the event reads, and those that it writes.
    pub fn ranges(&self) -> (&'a [ChunkRef], &'a [ChunkRef]) {
        self.action().ranges()
    }
}

impl<'a> Trace<'a> {
    pub fn unroll(program: &'a Program, size: Size, budget: &mut Budget) -> Result<Self> {
        let mut trace = Self::empty(program, size.is_conservative);
        let mut edges = Vec::new();
        for (rank, rank_program) in (0..).zip(&program.ranks) {
            for (block, steps) in (0..).zip(&rank_program.blocks) {
                let first = trace.events.len() as u32;
                for step in steps {
                    let location = OpLocation { rank, block, pipeline: None, step };
                    trace.push_rounds(location, size, &mut edges, budget)?;
                }
                trace.blocks.push(first..trace.events.len() as u32);
            }
        }
        budget.hold(trace.blocks.len() as u64, EVENT_BYTES)?;
        budget.hold(trace.counter_count() as u64, COUNT_BYTES)?;
        let barriers = program.ranks.iter().map(|rank| rank.barriers.len() as u64).sum();
        budget.hold(barriers, SEGMENT_BYTES)?;
        trace.cut(&edges, size.chunk_bytes, budget)?;
        Ok(trace)
    }

    fn empty(program: &'a Program, is_conservative: bool) -> Self {
        let mut starts = [0; 5];
        for (index, buffer_type) in BUFFER_TYPES.into_iter().enumerate() {
            let is_real = program.resolve_alias(0, buffer_type).0 == buffer_type;
            starts[index + 1] = starts[index] + if is_real { program.chunks[index] } else { 0 };
        }
        let mut counters = vec![0];
        for (rank, rank_program) in program.ranks.iter().enumerate() {
            counters.push(
                counters[rank]
                    + (rank_program.channels.len() + rank_program.semaphores.len()) as u32,
            );
        }
        Self {
            program,
            events: Vec::new(),
            blocks: Vec::new(),
            segments_per_chunk: 1,
            is_conservative,
            starts,
            counters,
        }
    }

    /// Adds the events of a step, and appends to `edges` the bytes that each event touches in its
    /// ranges.
    fn push_rounds(
        &mut self,
        location: OpLocation<'a>,
        size: Size,
        edges: &mut Vec<Range<u64>>,
        budget: &mut Budget,
    ) -> Result<()> {
        let bytes_of = |chunks: u32| u64::from(chunks) * size.chunk_bytes;
        let (steps, pipeline, unit, rounds) = match &location.step.action {
            Action::Pipeline(pipeline) => {
                let unit = size.unit_bytes(pipeline.unit);
                let rounds = bytes_of(pipeline.chunks).div_ceil(unit);
                (&pipeline.steps[..], location.step.op.or(Some(0)), unit, rounds)
            }
            _ => (slice::from_ref(location.step), None, u64::MAX, 1),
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
                let (location, thread) =
                    (OpLocation { pipeline, step, ..location }, self.blocks.len() as u32);
                self.events.push(Event { location, thread, span: 0..0 });
            }
        }
        Ok(())
    }

    /// Cuts chunks into segments at all of `edges`, and sets each event's span.
    fn cut(&mut self, edges: &[Range<u64>], chunk_bytes: u64, budget: &mut Budget) -> Result<()> {
        let ends = edges.iter().flat_map(|bytes| [bytes.start, bytes.end]);
        let mut cuts: Vec<u64> = ends.map(|byte| byte % chunk_bytes).chain([0]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        self.segments_per_chunk = cuts.len() as u32;
        let chunks = u64::from(self.starts[4]) * self.program.ranks.len() as u64;
        budget.hold(chunks * u64::from(self.segments_per_chunk), SEGMENT_BYTES)?;
        let segment = |byte: u64| {
            let within_chunk = cuts.partition_point(|&cut| cut < byte % chunk_bytes);
            (byte / chunk_bytes) as u32 * self.segments_per_chunk + within_chunk as u32
        };
        for (event, bytes) in self.events.iter_mut().zip(edges) {
            event.span = segment(bytes.start)..segment(bytes.end);
            let (sources, destinations) = event.ranges();
            budget.spend((sources.len() + destinations.len()) as u64)?;
            let ranges = sources.iter().chain(destinations);
            let owners: u64 =
                ranges.map(|range| self.program.owners(&range.owner).len() as u64).sum();
            budget.hold(owners * event.span.len() as u64, ACCESS_BYTES)?;
        }
        Ok(())
    }

    pub fn event(&self, index: u32) -> &Event<'a> {
        &self.events[index as usize]
    }

    /// Returns whether the packets at this offset of a range order their reader's later steps.
    pub fn is_reliable(&self, offset: u32) -> bool {
        !self.is_conservative || (offset + 1).is_multiple_of(self.segments_per_chunk)
    }

    pub fn segment_count(&self) -> usize {
        self.program.ranks.len() * (self.starts[4] * self.segments_per_chunk) as usize
    }

    /// Returns the first segment of a chunk.
    pub fn segment(&self, rank: u32, buffer_type: BufferType, chunk: u32) -> u32 {
        let (buffer_type, first) = self.program.resolve_alias(rank, buffer_type);
        (rank * self.starts[4] + self.starts[buffer_type as usize] + first + chunk)
            * self.segments_per_chunk
    }

    /// Returns the first segment of a range, on each rank that owns it.
    pub fn segments(&self, range: &'a ChunkRef) -> impl Iterator<Item = u32> {
        self.program
            .owners(&range.owner)
            .iter()
            .map(|&rank| self.segment(rank, range.buffer_type, range.chunk))
    }

    /// Names the chunk that holds a segment, for an error message.
    pub fn describe(&self, segment: u32) -> String {
        let (rank, chunk) = (
            segment / self.segments_per_chunk / self.starts[4],
            segment / self.segments_per_chunk % self.starts[4],
        );
        let buffer_type = self.starts[1..].partition_point(|&end| end <= chunk);
        format!(
            "chunk {} of rank {rank}'s {}",
            chunk - self.starts[buffer_type],
            BUFFER_TYPES[buffer_type]
        )
    }

    pub fn counter_count(&self) -> usize {
        self.counters[self.program.ranks.len()] as usize
    }

    /// Returns the counter that an event adds to or takes from, for one of the ids that it lists.
    pub fn counter(&self, event: &Event, id: u32) -> Option<usize> {
        let rank = event.location.rank;
        let channels = &self.program.ranks[rank as usize].channels;
        let (rank, index) = match event.action() {
            Action::Signal(_) => (channels[id as usize].peer, channels[id as usize].peer_end?),
            Action::Wait(_) => (rank, id),
            Action::Release(_) | Action::Acquire(_) => (rank, channels.len() as u32 + id),
            _ => return None,
        };
        Some((self.counters[rank as usize] + index) as usize)
    }

    /// Names that counter's channel or semaphore, for an error message.
    pub fn describe_counter(&self, event: &Event, id: u32) -> String {
        if matches!(event.action(), Action::Release(_) | Action::Acquire(_)) {
            return format!("semaphore {id}");
        }
        let channel = self.program.ranks[event.location.rank as usize].channels[id as usize];
        let kind = if channel.is_port { "port" } else { "memory" };
        format!("a {kind} channel with rank {}", channel.peer)
    }
}
