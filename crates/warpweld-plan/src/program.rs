//! The intermediate representation of a plan. Both file formats and the builder produce it, the
//! checker verifies it, and the executor compiles it.
//!
//! Memory is addressed in chunks. All chunks of a call have the same size, which is a multiple of
//! [`CHUNK_ALIGNMENT`], and the executor pads a message that does not divide evenly. Channels, semaphores
//! and barriers are numbered per rank, not per block. A block synchronises its threads between
//! steps.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::slice;

use serde::Serialize;

/// The size of every chunk, share and pipeline unit is a multiple of this many bytes.
pub const CHUNK_ALIGNMENT: u64 = 16;

/// A whole plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Program {
    /// The plan's name, which need not be unique.
    pub name: String,
    /// The collective that the steps compute.
    pub collective: Collective,
    /// Whether the input and the output alias. The collective determines how they overlap.
    pub in_place: bool,
    /// The message sizes that the plan is meant for, in bytes.
    pub sizes: RangeInclusive<u64>,
    /// The number of threads per block that the plan asks for. Any other number gives the same
    /// result.
    pub threads: u32,
    /// The number of chunks in each [`BufferType`], indexed by its discriminant. The counts are the same
    /// on every rank, and those of the input and the output are never 0.
    pub chunks: [u32; 4],
    /// Whether calls alternate between two copies of [`BufferType::Scratch`].
    pub doubles_scratch: bool,
    /// The members of each switch group, in ascending order.
    pub groups: Vec<Vec<u32>>,
    /// The program of each rank.
    pub ranks: Vec<Rank>,
}

impl Program {
    /// Resolves the aliasing of an in-place plan. Returns the buffer that really holds `rank`'s
    /// `buffer_type`, and the chunk at which it starts there.
    pub fn resolve_alias(&self, rank: u32, buffer_type: BufferType) -> (BufferType, u32) {
        let part = rank.saturating_mul(self.chunks[buffer_type as usize]);
        match (self.in_place, self.collective, buffer_type) {
            (true, Collective::AllGather, BufferType::Input) => (BufferType::Output, part),
            (true, Collective::AllGather, _) => (buffer_type, 0),
            (true, Collective::ReduceScatter, BufferType::Output) => (BufferType::Input, part),
            (true, _, BufferType::Output) => (BufferType::Input, 0),
            _ => (buffer_type, 0),
        }
    }

    /// Iterates over the steps of every block of every rank, in order. A pipeline is one step.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.ranks.iter().flat_map(|rank| &rank.blocks).flatten()
    }

    /// Connects two different ranks by a new channel, and returns the channel's index on each.
    pub(crate) fn connect(&mut self, a: u32, b: u32, is_port: bool) -> [u32; 2] {
        let ends = [a, b].map(|rank| self.ranks[rank as usize].channels.len() as u32);
        for (rank, peer, peer_end) in [(a, b, Some(ends[1])), (b, a, Some(ends[0]))] {
            self.ranks[rank as usize].channels.push(Channel { peer, peer_end, is_port });
        }
        ends
    }

    /// Returns the ranks whose memory `owner` stands for.
    pub(crate) fn owners<'a>(&'a self, owner: &'a Owner) -> &'a [u32] {
        match owner {
            Owner::Rank(rank) => slice::from_ref(rank),
            Owner::Group(group) => &self.groups[*group as usize],
        }
    }
}

/// The collective that a plan computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in rank order.
    AllGather,
    /// Rank `r` gets part `r` of the reduction.
    ReduceScatter,
    /// Part `p` of rank `r`'s output is part `r` of rank `p`'s input.
    AllToAll,
    /// Every rank gets the input of one peer.
    SendReceive,
    /// Every rank gets the input of the root.
    Broadcast,
    /// The ops alone define the result, so the checker cannot tell whether it is the intended one.
    Custom,
}

impl Collective {
    /// Returns the number of output chunks, or `None` if this collective cannot take `input` chunks
    /// on `ranks` ranks.
    pub(crate) fn output_chunks(self, input: u32, ranks: u32) -> Option<u32> {
        match self {
            Self::AllGather => input.checked_mul(ranks),
            Self::ReduceScatter | Self::AllToAll if !input.is_multiple_of(ranks) => None,
            Self::ReduceScatter => input.checked_div(ranks),
            _ => Some(input),
        }
    }
}

/// Prints the name that plan files use.
impl Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "allreduce",
            Self::AllGather => "allgather",
            Self::ReduceScatter => "reducescatter",
            Self::AllToAll => "alltoall",
            Self::SendReceive => "sendrecv",
            Self::Broadcast => "broadcast",
            Self::Custom => "custom",
        })
    }
}

/// One of a rank's buffers. Buffers do not overlap, except for the input and the output of an
/// in-place plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum BufferType {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
    /// Scratch that holds plain data.
    Scratch,
    /// Scratch that holds LL packets, in which each byte of data takes two bytes. Calls alternate
    /// between two copies, and a read waits for the current call's flag.
    Packets,
}

impl Display for BufferType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["input", "output", "scratch", "packets"][*self as usize])
    }
}

/// The part of a plan that one rank runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Rank {
    /// This rank's ends of memory channels and port channels.
    pub channels: Vec<Channel>,
    /// The value that each semaphore has before and after a call.
    pub semaphores: Vec<u32>,
    /// The number of blocks that take part in each barrier.
    pub barriers: Vec<u32>,
    /// The steps of each thread block.
    pub blocks: Vec<Vec<Step>>,
}

/// One end of a channel, which carries a counting signal in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Channel {
    /// The rank at the other end.
    pub peer: u32,
    /// The index of the other end among the peer's channels, if the peer declares one.
    pub peer_end: Option<u32>,
    /// Whether transfers and signals go through the proxy's queue, in order.
    pub is_port: bool,
}

/// An action, and the op that it came from. One op may give several steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Step {
    /// The action to perform.
    pub action: Action,
    /// The op's name, as its format spells it.
    pub name: &'static str,
    /// The op's position in its block, or in its pipeline. It is `None` in a step that the checker
    /// added.
    pub op: Option<u32>,
}

/// The work of a block in one step. Signals, barriers and semaphores all have release and acquire
/// semantics.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Action {
    /// Does nothing but the block-wide synchronisation that follows every step.
    Nop,
    /// Waits for other blocks of this rank at the barrier with this index.
    Barrier(u32),
    /// Sends one signal to the other end of each channel.
    Signal(Vec<u32>),
    /// Waits for one signal on each channel, and consumes it.
    Wait(Vec<u32>),
    /// Waits until everything that this rank has queued on each port channel has completed.
    Flush(Vec<u32>),
    /// Adds one to each semaphore.
    Release(Vec<u32>),
    /// Takes one from each semaphore, in order.
    Acquire(Vec<u32>),
    /// Moves data with the block's own loads and stores.
    Move(Move),
    /// Queues a copy on a port channel.
    Send(Transfer),
    /// Repeats steps over successive slices of their chunk ranges.
    Pipeline(Pipeline),
}

impl Action {
    /// Returns the chunk ranges that the action reads, and those that it writes.
    pub(crate) fn ranges(&self) -> (&[ChunkRef], &[ChunkRef]) {
        match self {
            Self::Move(data) => (&data.sources, &data.destinations),
            Self::Send(copy) => (slice::from_ref(&copy.from), slice::from_ref(&copy.to)),
            _ => (&[], &[]),
        }
    }

    /// Returns the length of the action's chunk ranges, which is 0 if it has none.
    pub(crate) fn extent(&self) -> Extent {
        match self {
            Self::Move(data) => data.extent,
            Self::Send(copy) => copy.extent,
            _ => Extent::whole(0),
        }
    }

    /// Returns the channels or semaphores that the action lists.
    pub(crate) fn ids(&self) -> &[u32] {
        match self {
            Self::Signal(ids) | Self::Wait(ids) | Self::Flush(ids) => ids,
            Self::Release(ids) | Self::Acquire(ids) => ids,
            _ => &[],
        }
    }
}

/// Reduces the sources from left to right, and stores the result at every destination.
///
/// Packets are unpacked when read and packed when written. Storing packets releases the block's
/// earlier steps, and reading them acquires those steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Move {
    /// The ranges to read. There is at least one.
    pub sources: Vec<ChunkRef>,
    /// The ranges to write. There is at least one, and none partly overlaps a source.
    pub destinations: Vec<ChunkRef>,
    /// The length of every source and destination.
    pub extent: Extent,
    /// The operator that combines the sources, and the members of a switch group that is read.
    pub reduction: Reduction,
}

/// An asynchronous copy by the proxy thread. Either both ranges hold packets or neither does, and
/// the proxy does not wait for their flags.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Transfer {
    /// The port channel.
    pub channel: u32,
    /// The source, which is on this rank.
    pub from: ChunkRef,
    /// The destination, which is on the channel's peer.
    pub to: ChunkRef,
    /// The length of the source and of the destination.
    pub extent: Extent,
    /// Whether the block first waits for the flags of `from`.
    pub awaits_packets: bool,
}

/// A loop of steps. Round `q` narrows each chunk range to the `unit` bytes from `q * unit`, and a
/// block's share is cut from those bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Pipeline {
    /// The number of bytes in a round, which is a positive multiple of [`CHUNK_ALIGNMENT`].
    pub unit: u64,
    /// The number of chunks to cover, which determines the number of rounds.
    pub chunks: u32,
    /// The body of the loop. It contains no pipeline, and does not touch packets.
    pub steps: Vec<Step>,
}

/// The start of a range of consecutive chunks. The step's [`Extent`] gives its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct ChunkRef {
    /// The rank or switch group whose memory holds the range.
    pub owner: Owner,
    /// The buffer that holds the range.
    pub buffer_type: BufferType,
    /// The index of the first chunk.
    pub chunk: u32,
}

/// The owner of the memory that holds a chunk range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Owner {
    /// One rank, which may be the rank that runs the step.
    Rank(u32),
    /// All members of one of [`Program::groups`]. A load reduces over them, and a store reaches
    /// them all.
    Group(u32),
}

/// The length of a chunk range, and the share of it that one block of a thread block group takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Extent {
    /// The length of the whole range, in chunks.
    pub chunks: u32,
    /// The index of this block's share, which is below `shares`.
    pub share: u32,
    /// The number of blocks that split the range. It is 1 for a block that works alone.
    pub shares: u32,
}

impl Extent {
    /// Returns the extent of a block that takes all of `chunks` chunks.
    pub fn whole(chunks: u32) -> Self {
        Self { chunks, share: 0, shares: 1 }
    }

    /// Returns this block's part of a range of `bytes`. The boundaries are proportional and rounded
    /// down, so their order is the same at every size, and what the checker proves at one size
    /// holds at all.
    pub fn share_of(self, bytes: u64) -> std::ops::Range<u64> {
        let edge = |share: u32| {
            let units = u128::from(bytes / CHUNK_ALIGNMENT) * u128::from(share);
            (units / u128::from(self.shares)) as u64 * CHUNK_ALIGNMENT
        };
        edge(self.share)..edge(self.share + 1)
    }
}

/// The operator of a reduction. Each partial sum is rounded to the element type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum. Integer sums wrap around.
    #[default]
    Sum,
    /// The minimum.
    Min,
    /// The maximum.
    Max,
}
