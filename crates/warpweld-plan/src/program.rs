//! The one form that both file formats load into, that the checker reads and that the executor runs.
//!
//! All chunks of a call are equally long, and a multiple of [`GRANULE`]; the executor pads a message
//! that does not divide so. Every index is rank-level. A block synchronises its threads between steps.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::slice;

use serde::Serialize;

/// Bytes that every chunk, share and pipeline unit is a multiple of.
pub const GRANULE: u64 = 16;

/// A whole plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Program {
    /// A label, which need not be unique.
    pub name: String,
    /// What the steps compute.
    pub collective: Collective,
    /// Whether input and output alias, as the collective says.
    pub in_place: bool,
    /// The message sizes that it is meant for, in bytes.
    pub sizes: RangeInclusive<u64>,
    /// The block width that it asks for. Any other gives the same result.
    pub threads: u32,
    /// Chunks in each [`Area`], by its discriminant, on every rank. Input and output are never 0.
    pub chunks: [u32; 4],
    /// Whether calls alternate between two copies of [`Area::Scratch`].
    pub doubles_scratch: bool,
    /// The members of each switch group, in ascending order.
    pub groups: Vec<Vec<u32>>,
    /// What each rank does.
    pub ranks: Vec<Rank>,
}

impl Program {
    /// Where `rank`'s `area` really lies: an area that aliases no larger one, and a chunk of it.
    pub fn home(&self, rank: u32, area: Area) -> (Area, u32) {
        let part = rank.saturating_mul(self.chunks[area as usize]);
        match (self.in_place, self.collective, area) {
            (true, Collective::AllGather, Area::Input) => (Area::Output, part),
            (true, Collective::AllGather, _) => (area, 0),
            (true, Collective::ReduceScatter, Area::Output) => (Area::Input, part),
            (true, _, Area::Output) => (Area::Input, 0),
            _ => (area, 0),
        }
    }

    /// The steps of every block of every rank, in order. A pipeline is one step.
    pub(crate) fn steps(&self) -> impl Iterator<Item = &Step> {
        self.ranks.iter().flat_map(|rank| &rank.blocks).flatten()
    }

    /// Links two different ranks by a new channel, and gives its number on each.
    pub(crate) fn connect(&mut self, a: u32, b: u32, is_port: bool) -> [u32; 2] {
        let ends = [a, b].map(|rank| self.ranks[rank as usize].channels.len() as u32);
        for (rank, peer, far_end) in [(a, b, Some(ends[1])), (b, a, Some(ends[0]))] {
            self.ranks[rank as usize].channels.push(Channel { peer, far_end, is_port });
        }
        ends
    }

    /// The ranks that have a run.
    pub(crate) fn owners<'a>(&'a self, owner: &'a Owner) -> &'a [u32] {
        match owner {
            Owner::Rank(rank) => slice::from_ref(rank),
            Owner::Group(group) => &self.groups[*group as usize],
        }
    }
}

/// What a plan computes.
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
    /// The output's chunks, if an input of `input` chunks suits this collective on `ranks` ranks.
    pub(crate) fn output_chunks(self, input: u32, ranks: u32) -> Option<u32> {
        match self {
            Self::AllGather => input.checked_mul(ranks),
            Self::ReduceScatter | Self::AllToAll if !input.is_multiple_of(ranks) => None,
            Self::ReduceScatter => input.checked_div(ranks),
            _ => Some(input),
        }
    }
}

/// As plan files spell it.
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

/// A rank's memory. No two areas overlap, but for input and output in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub enum Area {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
    /// Scratch that holds plain data.
    Scratch,
    /// Scratch that holds packets, so each byte takes two. Calls alternate between two copies, and
    /// reading waits for this call's flag.
    Packets,
}

impl Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["input", "output", "scratch", "packets"][*self as usize])
    }
}

/// One rank's part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Rank {
    /// Its ends of memory and port channels.
    pub channels: Vec<Channel>,
    /// Each semaphore's value before and after a call.
    pub semaphores: Vec<u32>,
    /// How many blocks meet at each barrier.
    pub barriers: Vec<u32>,
    /// Each block's steps.
    pub blocks: Vec<Vec<Step>>,
}

/// One end of a link that carries a counting signal each way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Channel {
    /// The rank at the other end.
    pub peer: u32,
    /// Which of the peer's channels is that end, if it has one.
    pub far_end: Option<u32>,
    /// Whether transfers and signals go through the proxy's queue, in order.
    pub is_port: bool,
}

/// An action, and the op that it came from. One op may give several steps.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Step {
    /// What is done.
    pub action: Action,
    /// The op's name, as its format spells it.
    pub name: &'static str,
    /// The op's position in its block, or in its pipeline. `None` in a handshake that was added.
    pub op: Option<u32>,
}

/// What a block does in one step. Signals, barriers and semaphores all release and acquire.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Action {
    /// Only the synchronisation that follows every step.
    Nothing,
    /// Meets other blocks of the rank at this barrier.
    Barrier(u32),
    /// Adds one at the far end of each channel.
    Signal(Vec<u32>),
    /// Takes one signal from each channel.
    Wait(Vec<u32>),
    /// Waits until all that the rank has queued on each port channel has taken effect.
    Flush(Vec<u32>),
    /// Adds one to each semaphore.
    Release(Vec<u32>),
    /// Takes one from each semaphore, in order.
    Acquire(Vec<u32>),
    /// Moves data with the block's own loads and stores.
    Move(Move),
    /// Queues a copy on a port channel.
    Send(Transfer),
    /// Repeats steps over slices of their runs.
    Pipeline(Pipeline),
}

impl Action {
    /// What it reads, and what it stores.
    pub(crate) fn runs(&self) -> (&[Run], &[Run]) {
        match self {
            Self::Move(data) => (&data.sources, &data.destinations),
            Self::Send(copy) => (slice::from_ref(&copy.from), slice::from_ref(&copy.to)),
            _ => (&[], &[]),
        }
    }

    /// The length of its runs, which is 0 if it has none.
    pub(crate) fn extent(&self) -> Extent {
        match self {
            Self::Move(data) => data.extent,
            Self::Send(copy) => copy.extent,
            _ => Extent::whole(0),
        }
    }

    /// The channels or semaphores that it lists.
    pub(crate) fn ids(&self) -> &[u32] {
        match self {
            Self::Signal(ids) | Self::Wait(ids) | Self::Flush(ids) => ids,
            Self::Release(ids) | Self::Acquire(ids) => ids,
            _ => &[],
        }
    }
}

/// Folds the sources from left to right, and stores the result at every destination. Packets are
/// unpacked when read and packed when written. Storing packets releases the block's earlier steps,
/// and reading them acquires.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Move {
    /// At least one.
    pub sources: Vec<Run>,
    /// At least one. Each is either the same bytes as a source, or apart from it.
    pub destinations: Vec<Run>,
    /// The length of every run.
    pub extent: Extent,
    /// How sources combine, and the members of a group that is read.
    pub reduction: Reduction,
}

/// A copy that the proxy makes later. Both runs are packets, or neither; no flag is waited for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Transfer {
    /// The port channel.
    pub channel: u32,
    /// On this rank.
    pub from: Run,
    /// On the channel's peer.
    pub to: Run,
    /// The length of both.
    pub extent: Extent,
    /// Whether the block first waits for the flags of `from`.
    pub awaits_packets: bool,
}

/// Round `q` narrows each run to its `unit` bytes from `q * unit`, and a share is cut from those.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Pipeline {
    /// Bytes in a round: a positive multiple of [`GRANULE`].
    pub unit: u64,
    /// There are as many rounds as cover this many chunks.
    pub chunks: u32,
    /// None is a pipeline or touches packets.
    pub steps: Vec<Step>,
}

/// Where a run starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Run {
    /// Whose memory it is.
    pub owner: Owner,
    /// Which area.
    pub area: Area,
    /// Its first chunk.
    pub chunk: u32,
}

/// Whose memory a run is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Owner {
    /// A rank's, which may be this one.
    Rank(u32),
    /// Every member's of one of [`Program::groups`]: a load reduces them, and a store reaches them all.
    Group(u32),
}

/// A run's length, and the share of it that one block of a group takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Extent {
    /// The whole run's length.
    pub chunks: u32,
    /// Below `shares`.
    pub share: u32,
    /// 1 for a block on its own.
    pub shares: u32,
}

impl Extent {
    /// All of `chunks` chunks.
    pub fn whole(chunks: u32) -> Self {
        Self { chunks, share: 0, shares: 1 }
    }

    /// This share of `bytes`. Edges are proportional and rounded down, so their order is the same at
    /// every size, and what the checker finds at one size holds at all.
    pub fn share_of(self, bytes: u64) -> std::ops::Range<u64> {
        let edge = |share: u32| {
            let granules = u128::from(bytes / GRANULE) * u128::from(share);
            (granules / u128::from(self.shares)) as u64 * GRANULE
        };
        edge(self.share)..edge(self.share + 1)
    }
}

/// How values combine. Each sum is rounded to the element type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap.
    #[default]
    Sum,
    /// The least.
    Min,
    /// The greatest.
    Max,
}
