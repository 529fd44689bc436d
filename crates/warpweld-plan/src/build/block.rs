//! The ops that can be added to a block of a plan.

use std::fmt::Display;

use super::builder::Builder;
use super::chunks::{Chunks, narrow};
use crate::error::ErrorKind;
use crate::limits::{MAX_BLOCKS, MAX_STEPS};
use crate::program::{
    Action, BufferType, ChunkRef, Collective, Extent, Move, Owner, Rank, Reduction, Step, Transfer,
};

/// Adds ops to one thread block, which runs them in order.
///
/// A block has one channel to each peer. It leads to that peer's block of the same number.
#[derive(Debug)]
pub struct Block<'a> {
    builder: &'a mut Builder,
    rank: u32,
    block: u32,
    /// The name of the op that is being added. Its position and extent follow.
    name: &'static str,
    op: u32,
    extent: Extent,
}

impl Builder {
    /// Returns a handle that appends ops to block `block` of `rank`.
    pub fn block(&mut self, rank: usize, block: usize) -> Block<'_> {
        if block >= MAX_BLOCKS as usize {
            let message = format_args!("block {block} is over the limit of {MAX_BLOCKS} on a rank");
            self.refuse(ErrorKind::TooLarge, message);
        } else if let Some(Rank { blocks, .. }) = self.program.ranks.get_mut(rank) {
            blocks.resize(blocks.len().max(block + 1), Vec::new());
        } else {
            let ranks = self.hosts.len();
            self.refuse(ErrorKind::Invalid, format_args!("there is no rank {rank}, of {ranks}"));
        }
        Block::new(self, narrow(rank), narrow(block))
    }
}

impl<'a> Block<'a> {
    fn new(builder: &'a mut Builder, rank: u32, block: u32) -> Self {
        Self { builder, rank, block, name: "", op: 0, extent: Extent::whole(0) }
    }

    /// Restricts the copies and reductions that follow on this handle to part `share` of `shares`,
    /// so that several blocks can split the same chunks. MSCCL++ calls such blocks a thread block
    /// group.
    pub fn share(&mut self, share: usize, shares: usize) -> &mut Self {
        self.extent = Extent { share: narrow(share), shares: narrow(shares), ..self.extent };
        self
    }

    /// Copies `from` to each of `to`, and reads it only once.
    ///
    /// A copy to another host is queued on a port channel, and completes before the next signal to
    /// that peer. Its source must be on this rank, and must not change until a flush. Either both
    /// ends hold packets or neither does.
    pub fn copy(&mut self, from: Chunks, to: impl IntoIterator<Item = Chunks>) -> &mut Self {
        self.add("copy", |block| {
            let (far, near): (Vec<_>, Vec<_>) =
                to.into_iter().partition(|to| block.is_on_other_host(to));
            let awaits_packets = from.buffer_type == BufferType::Packets;
            block.extent.chunks = from.end.saturating_sub(from.start);
            for to in &far {
                let channel = block.channel(to.rank?)?;
                let (from, to, extent) = (block.range(from)?, block.range(*to)?, block.extent);
                block.push(Action::Send(Transfer { channel, from, to, extent, awaits_packets }))?;
            }
            if near.is_empty() { Some(()) } else { block.add_move(vec![from], near) }
        })
    }

    /// Reduces `from` from left to right, and stores the result at each of `to`. All of these
    /// chunks must be on this host.
    pub fn reduce(
        &mut self,
        from: impl IntoIterator<Item = Chunks>,
        to: impl IntoIterator<Item = Chunks>,
    ) -> &mut Self {
        self.add("reduce", |block| {
            block.add_move(from.into_iter().collect(), to.into_iter().collect())
        })
    }

    /// Tells each of `peers` that the ops before this one are done.
    pub fn signal(&mut self, peers: impl IntoIterator<Item = usize>) -> &mut Self {
        self.add("signal", |block| block.on_channels(peers, Action::Signal))
    }

    /// Waits for one signal from each of `peers`.
    pub fn wait(&mut self, peers: impl IntoIterator<Item = usize>) -> &mut Self {
        self.add("wait", |block| block.on_channels(peers, Action::Wait))
    }

    /// Waits until this block's copies to each of `peers`, which are on other hosts, have
    /// completed.
    pub fn flush(&mut self, peers: impl IntoIterator<Item = usize>) -> &mut Self {
        self.add("flush", |block| block.on_channels(peers, Action::Flush))
    }

    /// Waits until every block of this rank has reached a barrier.
    pub fn barrier(&mut self) -> &mut Self {
        self.add("barrier", |block| {
            // The number of blocks is filled in when the plan is complete.
            block.builder.program.ranks[block.rank as usize].barriers = vec![0];
            block.push(Action::Barrier(0))
        })
    }

    /// Runs `op` unless the plan already has a mistake, so `op` can assume that the rank and the
    /// block exist.
    fn add(&mut self, name: &'static str, op: impl FnOnce(&mut Self) -> Option<()>) -> &mut Self {
        if self.builder.mistake.is_none() {
            let last = self.steps().last().and_then(|step| step.op);
            (self.name, self.op) = (name, last.map_or(0, |op| op + 1));
            op(self);
        }
        self
    }

    fn steps(&mut self) -> &mut Vec<Step> {
        &mut self.builder.program.ranks[self.rank as usize].blocks[self.block as usize]
    }

    fn require(&mut self, holds: bool, message: impl Display) -> Option<()> {
        let Self { rank, block, name, op, .. } = *self;
        if !holds {
            let message = format_args!("rank {rank}, block {block}, op {op} ({name}) {message}");
            self.builder.refuse(ErrorKind::Invalid, message);
        }
        holds.then_some(())
    }

    fn push(&mut self, action: Action) -> Option<()> {
        self.builder.steps += 1;
        if self.builder.steps > MAX_STEPS {
            let message = format_args!("steps are over the limit of {MAX_STEPS}");
            self.builder.refuse(ErrorKind::TooLarge, message);
            return None;
        }
        let step = Step { action, name: self.name, op: Some(self.op) };
        self.steps().push(step);
        Some(())
    }

    fn is_on_other_host(&self, chunks: &Chunks) -> bool {
        let hosts = &self.builder.hosts;
        let host = chunks.rank.and_then(|rank| hosts.get(rank as usize));
        host.is_some_and(|&host| host != hosts[self.rank as usize])
    }

    fn channel(&mut self, peer: u32) -> Option<u32> {
        let Self { rank, block, .. } = *self;
        let is_peer = peer != rank && (peer as usize) < self.builder.hosts.len();
        self.require(is_peer, format_args!("cannot have rank {peer} as a peer"))?;
        let Builder { channels, program, hosts, .. } = self.builder;
        if let Some(&channel) = channels.get(&[rank, block, peer]) {
            return Some(channel);
        }
        let [near, far] = program.connect(rank, peer, hosts[rank as usize] != hosts[peer as usize]);
        channels.extend([([rank, block, peer], near), ([peer, block, rank], far)]);
        Some(near)
    }

    fn on_channels(
        &mut self,
        peers: impl IntoIterator<Item = usize>,
        action: fn(Vec<u32>) -> Action,
    ) -> Option<()> {
        let channels: Vec<_> =
            peers.into_iter().map(|peer| self.channel(narrow(peer))).collect::<Option<_>>()?;
        if channels.is_empty() { Some(()) } else { self.push(action(channels)) }
    }

    fn range(&mut self, Chunks { rank, buffer_type, start, end }: Chunks) -> Option<ChunkRef> {
        self.require(start <= end, format_args!("has chunks {start}..{end}, which run backwards"))?;
        self.require(end - start == self.extent.chunks, "has ranges of different lengths")?;
        let program = &mut self.builder.program;
        let is_custom_output =
            (program.collective, buffer_type) == (Collective::Custom, BufferType::Output);
        if is_custom_output || matches!(buffer_type, BufferType::Scratch | BufferType::Packets) {
            program.chunks[buffer_type as usize] = program.chunks[buffer_type as usize].max(end);
        }
        program.doubles_scratch |= buffer_type == BufferType::Scratch;
        Some(ChunkRef { owner: Owner::Rank(rank.unwrap_or(self.rank)), buffer_type, chunk: start })
    }

    fn add_move(&mut self, from: Vec<Chunks>, to: Vec<Chunks>) -> Option<()> {
        let is_on_this_host = !from.iter().chain(&to).any(|chunks| self.is_on_other_host(chunks));
        self.require(
            is_on_this_host,
            "reaches another host, which only a copy from this rank can",
        )?;
        self.extent.chunks = from.first().map_or(0, |from| from.end.saturating_sub(from.start));
        self.require(!from.is_empty(), "needs a source")?;
        let mut ranges = |list: Vec<Chunks>| -> Option<Vec<ChunkRef>> {
            list.into_iter().map(|chunks| self.range(chunks)).collect()
        };
        let (sources, destinations) = (ranges(from)?, ranges(to)?);
        let (extent, reduction) = (self.extent, Reduction::Sum);
        self.push(Action::Move(Move { sources, destinations, extent, reduction }))
    }
}
