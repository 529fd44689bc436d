//! Checks that every index and chunk range is in bounds. The rest of the checker and the executor
//! rely on that.

use std::fmt::Display;

use super::location::OpLocation;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{
    MAX_BLOCKS, MAX_CHUNKS, MAX_IDS, MAX_RANKS, MAX_SEMAPHORE, MAX_STEPS, MAX_THREADS,
};
use crate::program::{
    Action, BufferType, CHUNK_ALIGNMENT, Channel, ChunkRef, Collective, Extent, Move, Owner,
    Program, Rank, Transfer,
};

pub(super) fn validate(program: &Program) -> Result<()> {
    validate_header(program)?;
    let mut steps = 0;
    for (rank, rank_program) in (0..).zip(&program.ranks) {
        validate_rank(program, rank, rank_program)?;
        for (block, list) in (0..).zip(&rank_program.blocks) {
            for step in list {
                let location = OpLocation { rank, block, pipeline: None, step };
                steps += Validator { program, rank_program, location }.step()?;
            }
        }
    }
    within(steps, MAX_STEPS as u32, "steps")
}

fn within(count: usize, limit: u32, what: &str) -> Result<()> {
    if count > limit as usize {
        let message = format_args!("{count} {what} are over the limit of {limit}");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}

fn require(holds: bool, message: impl Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(ErrorKind::Invalid, message)) }
}

fn validate_header(program: &Program) -> Result<()> {
    let Program { collective, in_place, threads, chunks: [input, output, ..], .. } = *program;
    within(program.ranks.len(), MAX_RANKS, "ranks")?;
    within(program.groups.len(), MAX_IDS, "switch groups")?;
    within(threads as usize, MAX_THREADS, "threads")?;
    program.chunks.iter().try_for_each(|&chunks| within(chunks as usize, MAX_CHUNKS, "chunks"))?;
    let ranks = program.ranks.len() as u32;
    require(ranks > 0 && threads > 0, "a plan needs a rank, and a block needs a thread")?;
    require(!program.sizes.is_empty(), "the range of message sizes is empty")?;
    let is_free = collective == Collective::Custom && !in_place;
    require(
        input.min(output) > 0
            && (is_free || collective.output_chunks(input, ranks) == Some(output)),
        format_args!(
            "{input} input and {output} output chunks do not fit {collective}{} on {ranks} ranks",
            if in_place { " in place" } else { "" }
        ),
    )?;
    program.groups.iter().try_for_each(|members| {
        let is_set = members.is_sorted_by(|a, b| a < b) && members.last() < Some(&ranks);
        require(is_set && !members.is_empty(), "a switch group must list ranks in ascending order")
    })
}

fn validate_rank(program: &Program, rank: u32, rank_program: &Rank) -> Result<()> {
    within(rank_program.blocks.len(), MAX_BLOCKS, "blocks on a rank")?;
    within(rank_program.channels.len(), MAX_IDS, "channels on a rank")?;
    within(rank_program.semaphores.len(), MAX_IDS, "semaphores on a rank")?;
    within(rank_program.barriers.len(), MAX_IDS, "barriers on a rank")?;
    for &value in &rank_program.semaphores {
        within(value as usize, MAX_SEMAPHORE, "units in a semaphore")?;
    }
    for (index, &Channel { peer, peer_end, is_port }) in (0..).zip(&rank_program.channels) {
        let back = Channel { peer: rank, peer_end: Some(index), is_port };
        let is_linked = program.ranks.get(peer as usize).is_some_and(|other| {
            peer_end.is_none_or(|end| other.channels.get(end as usize) == Some(&back))
        });
        require(
            is_linked && peer != rank,
            format_args!("rank {rank}'s channel {index} cannot lead to rank {peer}"),
        )?;
    }
    Ok(())
}

struct Validator<'a> {
    program: &'a Program,
    rank_program: &'a Rank,
    location: OpLocation<'a>,
}

impl Validator<'_> {
    fn require(&self, holds: bool, message: impl Display) -> Result<()> {
        if holds { Ok(()) } else { Err(self.location.error(ErrorKind::Invalid, message)) }
    }

    fn ids(&self, ids: &[u32], count: usize, what: &str) -> Result<()> {
        ids.iter().try_for_each(|&id| {
            self.require((id as usize) < count, format_args!("names {what} {id}, of {count}"))
        })
    }

    fn ports(&self, channels: &[u32]) -> Result<()> {
        self.ids(channels, self.rank_program.channels.len(), "channel")?;
        let are_ports = channels.iter().all(|&id| self.rank_program.channels[id as usize].is_port);
        self.require(are_ports, "needs a port channel")
    }

    /// Validates the step, and returns the number of steps that it counts as.
    fn step(&self) -> Result<usize> {
        match &self.location.step.action {
            Action::Nop => {}
            Action::Barrier(id) => self.ids(&[*id], self.rank_program.barriers.len(), "barrier")?,
            Action::Signal(ids) | Action::Wait(ids) => {
                self.ids(ids, self.rank_program.channels.len(), "channel")?;
            }
            Action::Flush(ids) => self.ports(ids)?,
            Action::Release(ids) | Action::Acquire(ids) => {
                self.ids(ids, self.rank_program.semaphores.len(), "semaphore")?;
            }
            Action::Move(data) => self.move_step(data)?,
            Action::Send(transfer) => self.transfer(transfer)?,
            Action::Pipeline(pipeline) => {
                self.require(self.location.pipeline.is_none(), "is inside another pipeline")?;
                let has_unit = pipeline.unit > 0 && pipeline.unit.is_multiple_of(CHUNK_ALIGNMENT);
                self.require(has_unit, "needs a unit that is a positive multiple of 16 bytes")?;
                self.chunks(pipeline.chunks)?;
                for step in &pipeline.steps {
                    let pipeline = Some(self.location.step.op.unwrap_or(0));
                    Validator { location: OpLocation { pipeline, step, ..self.location }, ..*self }
                        .step()?;
                }
                return Ok(1 + pipeline.steps.len());
            }
        }
        Ok(1)
    }

    fn chunks(&self, chunks: u32) -> Result<()> {
        self.require((1..=MAX_CHUNKS).contains(&chunks), format_args!("covers {chunks} chunks"))
    }

    fn move_step(&self, Move { sources, destinations, extent, .. }: &Move) -> Result<()> {
        let has_ends = !sources.is_empty() && !destinations.is_empty();
        self.require(has_ends, "needs a source and a destination")?;
        for source in sources {
            self.range(source, *extent)?;
            let is_own = source.owner == Owner::Rank(self.location.rank);
            self.require(
                is_own || source.buffer_type != BufferType::Packets,
                "reads another rank's packets",
            )?;
        }
        destinations.iter().try_for_each(|range| self.destination(range, *extent))
    }

    fn transfer(&self, transfer: &Transfer) -> Result<()> {
        let Transfer { channel, from, to, extent, awaits_packets } = *transfer;
        self.ports(&[channel])?;
        self.range(&from, extent)?;
        self.destination(&to, extent)?;
        let peer = self.rank_program.channels[channel as usize].peer;
        self.require(
            (from.owner, to.owner) == (Owner::Rank(self.location.rank), Owner::Rank(peer)),
            format_args!("must copy from this rank to rank {peer}"),
        )?;
        let is_packed = from.buffer_type == BufferType::Packets;
        let is_raw =
            is_packed == (to.buffer_type == BufferType::Packets) && (is_packed || !awaits_packets);
        self.require(is_raw, "cannot pack or unpack on a port channel")
    }

    fn destination(&self, range: &ChunkRef, extent: Extent) -> Result<()> {
        let may_store = self.program.in_place || range.buffer_type != BufferType::Input;
        self.require(may_store, "stores to the input of a plan that is not in place")?;
        self.range(range, extent)
    }

    fn range(
        &self,
        &ChunkRef { owner, buffer_type, chunk }: &ChunkRef,
        extent: Extent,
    ) -> Result<()> {
        let Extent { chunks, share, shares } = extent;
        let is_share = share < shares && shares <= MAX_BLOCKS;
        self.require(is_share, format_args!("takes share {share} of {shares}"))?;
        match owner {
            Owner::Rank(rank) => self.ids(&[rank], self.program.ranks.len(), "rank")?,
            Owner::Group(group) => {
                self.ids(&[group], self.program.groups.len(), "switch group")?;
                let is_member = self.program.groups[group as usize].contains(&self.location.rank);
                self.require(is_member, "uses a switch group that its rank is not in")?;
            }
        }
        let bound = self.program.chunks[buffer_type as usize];
        self.require(
            chunk.saturating_add(chunks) <= bound,
            format_args!(
                "has a range of {chunks} from chunk {chunk}, in {bound} chunks of {buffer_type}"
            ),
        )?;
        let is_sliced = self.location.pipeline.is_some();
        self.require(
            !is_sliced || buffer_type != BufferType::Packets,
            "has packets inside a pipeline",
        )
    }
}
