//! Lowers the ops of either format to steps.

use std::collections::BTreeMap;
use std::mem;

use super::header::Header;
use super::keywords::ChannelType;
use super::links::Links;
use super::node::Node;
use crate::error::Result;
use crate::limits::{MAX_BLOCKS, MAX_IDS, MAX_STEPS};
use crate::program::{
    Action, BufferType, Channel, ChunkRef, Extent, Move, Owner, Program, Rank, Reduction, Step,
    Transfer,
};

/// Collects the steps of one rank's blocks, one block after another.
pub(super) struct BlockWriter<'a> {
    pub header: &'a Header,
    pub rank: u32,
    /// The name of the op that is being read. Its position and extent follow.
    pub name: &'static str,
    pub position: u32,
    pub extent: Extent,
    pub steps: Vec<Step>,
    program: &'a mut Program,
    links: &'a mut Links,
    steps_in_plan: &'a mut usize,
    barriers: BTreeMap<u64, u32>,
}

/// Whether a chunk range holds plain data or packets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Plain,
    Packets,
}

impl<'a> BlockWriter<'a> {
    pub fn new(
        header: &'a Header,
        program: &'a mut Program,
        links: &'a mut Links,
        steps_in_plan: &'a mut usize,
        rank: u32,
    ) -> Self {
        Self {
            header,
            rank,
            name: "",
            position: 0,
            extent: Extent::whole(0),
            steps: Vec::new(),
            program,
            links,
            steps_in_plan,
            barriers: BTreeMap::new(),
        }
    }

    pub fn rank_program(&mut self) -> &mut Rank {
        &mut self.program.ranks[self.rank as usize]
    }

    /// Ends the current block, and adds it to the rank.
    pub fn finish(&mut self, node: &Node) -> Result<()> {
        node.within(*self.steps_in_plan as u64, MAX_STEPS as u32)?;
        let steps = mem::take(&mut self.steps);
        self.rank_program().blocks.push(steps);
        Ok(())
    }

    pub fn peer(&self, node: &Node) -> Result<u32> {
        match node.index(self.program.ranks.len(), "ranks")? {
            peer if peer == self.rank => Err(node.invalid("a rank cannot be its own peer")),
            peer => Ok(peer),
        }
    }

    /// Declares a channel to the rank that `node` names. Returns the channel's index and that rank.
    pub fn connect(&mut self, node: &Node, kind: ChannelType) -> Result<(u32, u32)> {
        let peer = self.peer(node)?;
        let channels = &mut self.rank_program().channels;
        channels.push(Channel { peer, peer_end: None, is_port: kind == ChannelType::Port });
        Ok((node.within(channels.len() as u64, MAX_IDS)? - 1, peer))
    }

    /// Declares a switch channel over `buffer_type`, and returns its group.
    pub fn bind(&mut self, group: &Node, buffer_type: BufferType) -> Result<Owner> {
        self.links.bind(self.program, self.rank, buffer_type, &group.get("ranks")).map(Owner::Group)
    }

    /// Checks and returns the chunk range that starts at `start` and has the current op's length.
    pub fn range(
        &mut self,
        owner: Owner,
        buffer: BufferType,
        start: &Node,
        form: Encoding,
    ) -> Result<ChunkRef> {
        let (chunk, chunks) = (start.number()?, self.extent.chunks);
        let bound = self.header.bounds[buffer as usize];
        if chunk.saturating_add(chunks.into()) > bound.into() {
            return Err(start.invalid(format_args!(
                "a range of {chunks} from chunk {chunk} leaves the {bound} chunks of {buffer}"
            )));
        }
        let buffer_type = match form {
            Encoding::Plain => buffer,
            Encoding::Packets if !self.header.has_packets => {
                return Err(start.invalid("packets need the protocol \"LL\""));
            }
            Encoding::Packets if buffer != BufferType::Scratch => {
                return Err(start.invalid(format_args!("packets must be in scratch, not {buffer}")));
            }
            Encoding::Packets => BufferType::Packets,
        };
        // Only the scratch that ops refer to is allocated.
        let used = &mut self.program.chunks[buffer_type as usize];
        *used = (*used).max(chunk as u32 + chunks);
        Ok(ChunkRef { owner, buffer_type, chunk: chunk as u32 })
    }

    pub fn push(&mut self, action: Action) {
        *self.steps_in_plan += 1;
        self.steps.push(Step { action, name: self.name, op: Some(self.position) });
    }

    pub fn barrier(&mut self, id: &Node, blocks: &Node) -> Result<()> {
        let count = blocks.positive(MAX_BLOCKS)?;
        let barriers = &mut self.program.ranks[self.rank as usize].barriers;
        let index = *self.barriers.entry(id.number()?).or_insert_with(|| {
            barriers.push(count);
            barriers.len() as u32 - 1
        });
        id.within(barriers.len() as u64, MAX_IDS)?;
        let earlier = barriers[index as usize];
        if earlier != count {
            return Err(blocks.invalid(format_args!("is {count}, but {earlier} at an earlier use")));
        }
        self.push(Action::Barrier(index));
        Ok(())
    }

    pub fn reduce(
        &mut self,
        sources: Vec<ChunkRef>,
        destinations: Vec<ChunkRef>,
        reduction: Reduction,
    ) {
        self.push(Action::Move(Move { sources, destinations, extent: self.extent, reduction }));
    }

    /// Adds one of an op's copies. Consecutive copies of the same source become one step, which
    /// reads the source once.
    pub fn copy(&mut self, from: ChunkRef, to: ChunkRef) {
        if let Some(Step { action: Action::Move(last), op, .. }) = self.steps.last_mut()
            && *op == Some(self.position)
            && (last.sources[0], last.extent) == (from, self.extent)
        {
            last.destinations.push(to);
        } else {
            self.reduce(vec![from], vec![to], Reduction::Sum);
        }
    }

    /// Returns the forms of the source and the destination in an op of the `put` family.
    pub fn put_forms(&self, kind: ChannelType) -> (Encoding, Encoding) {
        match (self.name, kind) {
            ("ppkt", ChannelType::Memory) => (Encoding::Plain, Encoding::Packets),
            ("ppkt" | "rppkt", _) => (Encoding::Packets, Encoding::Packets),
            _ => (Encoding::Plain, Encoding::Plain),
        }
    }

    pub fn send(&mut self, channel: u32, from: ChunkRef, to: ChunkRef) {
        let (extent, awaits_packets) = (self.extent, self.name == "rppkt");
        self.push(Action::Send(Transfer { channel, from, to, extent, awaits_packets }));
    }

    /// Adds the signal and the flush with which some ops of the `put` family end.
    pub fn end_put(&mut self, channels: Vec<u32>) {
        if matches!(self.name, "pws" | "pwsf") {
            self.push(Action::Signal(channels.clone()));
        }
        if self.name == "pwsf" {
            self.push(Action::Flush(channels));
        }
    }
}
