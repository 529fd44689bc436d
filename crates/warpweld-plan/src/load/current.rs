//! Reads the current format (MSCCL++ 0.8 and later), in which channels carry signals and ops name
//! remote buffers directly.

use std::mem;

use super::block::{BlockWriter, Encoding};
use super::keywords::{ChannelType, LOCAL, MEMORY, PAIRED, PORT, SWITCH, identify, read_buffer};
use super::node::Node;
use crate::error::Result;
use crate::limits::{MAX_BLOCKS, MAX_CHUNKS, MAX_IDS, MAX_SEMAPHORE};
use crate::program::{
    Action, BufferType, CHUNK_ALIGNMENT, ChunkRef, Extent, Owner, Pipeline, Reduction,
};

/// The ops of this format, with the channel types that each allows.
const OPS: &[(&[&str], &[ChannelType])] = &[
    (&["nop", "barrier", "pipeline", "sem_release", "sem_acquire"], LOCAL),
    (&["copy", "cpkt", "upkt", "re", "repkt", "recpkt"], LOCAL),
    (&["put", "ppkt", "rppkt", "signal", "wait", "rlxsignal", "rlxwait"], PAIRED),
    (&["pws", "pwsf", "flush"], PORT),
    (&["get", "res", "respkt", "recspkt", "rre", "rres"], MEMORY),
    (&["glres", "glre", "gstore", "gstorepkt"], SWITCH),
];

/// The channels and buffers that a rank or a block can refer to, indexed by [`ChannelType`].
#[derive(Default)]
struct Tables {
    /// Each memory channel's or port channel's index on the rank, and its peer.
    channels: [Vec<(u32, u32)>; 2],
    /// The remote buffers. For switch channels, this is the buffer of each channel.
    buffers: [Vec<(Owner, BufferType)>; 3],
}

pub(super) fn read_rank(block: &mut BlockWriter, gpu: &Node, blocks: &[Node]) -> Result<()> {
    let rank_level = rank_tables(block, gpu)?;
    let semaphores = gpu.get("semaphores");
    for semaphore in semaphores.list_or_empty()? {
        block.rank_program().semaphores.push(semaphore.get("init_value").count(MAX_SEMAPHORE)?);
    }
    semaphores.within(block.rank_program().semaphores.len() as u64, MAX_IDS)?;
    for node in blocks {
        read_ops(block, node, &block_tables(node, &rank_level)?, false)?;
        block.finish(node)?;
    }
    Ok(())
}

fn rank_tables(block: &mut BlockWriter, gpu: &Node) -> Result<Tables> {
    let mut tables = Tables::default();
    for entry in gpu.get("channels").list_or_empty()? {
        match ChannelType::read(&entry.get("channel_type"))? {
            ChannelType::Local => return Err(entry.get("channel_type").expected("a channel type")),
            ChannelType::Switch => {
                let (name, older_name) = (entry.get("buffer_type"), entry.get("buff"));
                let buffer_type =
                    read_buffer(&name.present().or(older_name.present()).unwrap_or(name))?;
                for group in entry.get("rank_groups").list()? {
                    tables.buffers[ChannelType::Switch as usize]
                        .push((block.bind(&group, buffer_type)?, buffer_type));
                }
            }
            kind => {
                for peer in entry.get("connected_to").list()? {
                    tables.channels[kind as usize].push(block.connect(&peer, kind)?);
                }
            }
        }
    }
    for entry in gpu.get("remote_buffers").list_or_empty()? {
        let peer = Owner::Rank(block.peer(&entry.get("rank"))?);
        let buffer = (peer, read_buffer(&entry.get("type"))?);
        PAIRED.iter().for_each(|&kind| tables.buffers[kind as usize].push(buffer));
    }
    Ok(tables)
}

fn block_tables(node: &Node, rank_level: &Tables) -> Result<Tables> {
    const WHAT: &str = "channels of this type on the rank";
    let mut tables = Tables::default();
    for entry in node.get("channels").list_or_empty()? {
        let kind = ChannelType::read(&entry.get("channel_type"))?;
        let at = kind as usize;
        for id in entry.get("channel_ids").list()? {
            match kind {
                ChannelType::Local => {
                    return Err(entry.get("channel_type").expected("a channel type"));
                }
                ChannelType::Switch => {
                    tables.buffers[at].push(id.pick(&rank_level.buffers[at], WHAT)?)
                }
                _ => tables.channels[at].push(id.pick(&rank_level.channels[at], WHAT)?),
            }
        }
    }
    for entry in node.get("remote_buffer_refs").list_or_empty()? {
        let access = entry.get("access_channel_type");
        let kind @ (ChannelType::Memory | ChannelType::Port) = ChannelType::read(&access)? else {
            return Err(access.expected("\"memory\" or \"port\""));
        };
        for id in entry.get("remote_buffer_ids").list()? {
            let buffer =
                id.pick(&rank_level.buffers[kind as usize], "remote buffers of the rank")?;
            tables.buffers[kind as usize].push(buffer);
        }
    }
    Ok(tables)
}

fn read_ops(
    block: &mut BlockWriter,
    parent: &Node,
    tables: &Tables,
    in_pipeline: bool,
) -> Result<()> {
    for (position, op) in (0..).zip(&parent.get("ops").list()?) {
        let (name, kind) = identify(op, "channel_type", OPS)?;
        if in_pipeline && (name == "pipeline" || name.ends_with("pkt")) {
            return Err(op.invalid(format_args!("`{name}` cannot be inside a pipeline")));
        }
        (block.name, block.position) = (name, position);
        OpReader { block, op, kind, tables }.read()?;
    }
    Ok(())
}

/// How an entry of `src_buff` or `dst_buff` is reached, and whether it holds packets.
type Role = (ChannelType, Encoding);
const OWN: Role = (ChannelType::Local, Encoding::Plain);
const OWN_PACKETS: Role = (ChannelType::Local, Encoding::Packets);
const PEER: Role = (ChannelType::Memory, Encoding::Plain);
const PEER_PACKETS: Role = (ChannelType::Memory, Encoding::Packets);
const GROUP: Role = (ChannelType::Switch, Encoding::Plain);
const GROUP_PACKETS: Role = (ChannelType::Switch, Encoding::Packets);

/// The roles of a list's first entries, and the role of any further entries.
type Roles = (&'static [Role], Option<Role>);

/// Returns the roles of the sources and the destinations of an op that lowers to one move.
fn roles(name: &str) -> (Roles, Roles) {
    let sources: Roles = match name {
        "upkt" | "gstorepkt" => (&[OWN_PACKETS], None),
        "re" | "res" => (&[OWN], Some(OWN)),
        "repkt" | "recpkt" | "respkt" | "recspkt" => (&[OWN], Some(OWN_PACKETS)),
        "rre" | "rres" => (&[OWN], Some(PEER)),
        "glres" => (&[GROUP], None),
        _ => (&[OWN], None),
    };
    let destinations: Roles = match name {
        "cpkt" => (&[OWN_PACKETS], None),
        "recpkt" => (&[OWN, OWN_PACKETS], None),
        "res" | "rres" => (&[OWN], Some(PEER)),
        "respkt" => (&[OWN], Some(PEER_PACKETS)),
        "recspkt" => (&[OWN, OWN_PACKETS], Some(PEER_PACKETS)),
        "glres" | "gstore" => (&[GROUP], None),
        "gstorepkt" => (&[GROUP_PACKETS], None),
        _ => (&[OWN], None),
    };
    (sources, destinations)
}

struct OpReader<'a, 'b> {
    block: &'a mut BlockWriter<'b>,
    op: &'a Node<'a>,
    kind: ChannelType,
    tables: &'a Tables,
}

impl OpReader<'_, '_> {
    fn read(&mut self) -> Result<()> {
        let op = self.op;
        let action = match self.block.name {
            "nop" => Action::Nop,
            "signal" | "rlxsignal" => Action::Signal(self.channels()?),
            "wait" | "rlxwait" => Action::Wait(self.channels()?),
            "flush" => Action::Flush(self.channels()?),
            "sem_release" => Action::Release(self.semaphores()?),
            "sem_acquire" => Action::Acquire(self.semaphores()?),
            "pipeline" => Action::Pipeline(self.pipeline()?),
            "barrier" => {
                return self.block.barrier(&op.get("barrier_id"), &op.get("num_threadblocks"));
            }
            "put" | "ppkt" | "rppkt" | "pws" | "pwsf" | "get" => return self.copies(),
            "glre" => return self.group_load(),
            _ => return self.reduce(),
        };
        self.block.push(action);
        Ok(())
    }

    fn channel(&self, id: &Node) -> Result<(u32, u32)> {
        id.pick(&self.tables.channels[self.kind as usize], "channels of this type in the block")
    }

    fn channels(&self) -> Result<Vec<u32>> {
        self.op.get("channel_ids").list()?.iter().map(|id| Ok(self.channel(id)?.0)).collect()
    }

    fn semaphores(&mut self) -> Result<Vec<u32>> {
        let count = self.block.rank_program().semaphores.len();
        let ids = self.op.get("semaphore_ids");
        ids.list()?.iter().map(|id| id.index(count, "semaphores of the rank")).collect()
    }

    fn pipeline(&mut self) -> Result<Pipeline> {
        let context = self.op.get("iter_context");
        let chunks = context.get("num_chunks").positive(MAX_CHUNKS)?;
        let (node, alignment) = (context.get("unit_size"), self.block.header.alignment);
        let unit = Some(node.number()?)
            .filter(|unit| *unit > 0 && unit.is_multiple_of(alignment))
            .and_then(|unit| unit.checked_next_multiple_of(CHUNK_ALIGNMENT))
            .ok_or_else(|| {
                node.invalid(format_args!("must be a positive multiple of {alignment}"))
            })?;
        let (outer, position) = (mem::take(&mut self.block.steps), self.block.position);
        read_ops(self.block, self.op, self.tables, true)?;
        (self.block.name, self.block.position) = ("pipeline", position);
        Ok(Pipeline { unit, chunks, steps: mem::replace(&mut self.block.steps, outer) })
    }

    /// Sets the extent of the ranges that follow. The length comes from `sized`, and the share from
    /// the op's `tbg_info`.
    fn set_extent(&mut self, sized: &Node) -> Result<()> {
        let mut extent = Extent::whole(sized.get("size").count(MAX_CHUNKS)?);
        if let Some(group) = self.op.get("tbg_info").present() {
            extent.shares = group.get("tbg_size").positive(MAX_BLOCKS)?;
            extent.share =
                group.get("tb_id").index(extent.shares as usize, "blocks of the group")?;
        }
        self.block.extent = extent;
        Ok(())
    }

    fn range(&mut self, entry: &Node, (kind, form): Role) -> Result<ChunkRef> {
        let (size, chunks) = (entry.get("size"), self.block.extent.chunks);
        if size.number()? != u64::from(chunks) {
            return Err(size.invalid(format_args!("must be {chunks}, as the source's is")));
        }
        let pick = |field, what| entry.get(field).pick(&self.tables.buffers[kind as usize], what);
        let (owner, buffer) = match kind {
            ChannelType::Local => (Owner::Rank(self.block.rank), read_buffer(&entry.get("type"))?),
            ChannelType::Switch => pick("switch_channel_id", "switch channels of the block")?,
            _ => pick("buffer_id", "remote buffers of the block for this channel type")?,
        };
        self.block.range(owner, buffer, &entry.get("index"), form)
    }

    fn ranges(&mut self, list: &Node, (first, rest): Roles) -> Result<Vec<ChunkRef>> {
        let entries =
            if rest.is_some() { list.list_from(first.len()) } else { list.list_of(first.len()) }?;
        let roles = first.iter().chain(rest.iter().cycle());
        entries.iter().zip(roles).map(|(entry, role)| self.range(entry, *role)).collect()
    }

    fn reduction(&self) -> Result<Reduction> {
        let node = self.op.get("reduce_op");
        match node.present().map_or(Ok("sum"), |node| node.text())? {
            "sum" => Ok(Reduction::Sum),
            "min" => Ok(Reduction::Min),
            "max" => Ok(Reduction::Max),
            _ => Err(node.expected("\"sum\", \"min\" or \"max\"")),
        }
    }

    fn reduce(&mut self) -> Result<()> {
        let (op, (from, to)) = (self.op, roles(self.block.name));
        self.set_extent(&op.get("src_buff").list_from(1)?[0])?;
        let mut sources = self.ranges(&op.get("src_buff"), from)?;
        if from.1 == Some(OWN_PACKETS) {
            // MSCCL++ adds the plain source last in a sum of packets.
            sources.rotate_left(1);
        }
        let destinations = self.ranges(&op.get("dst_buff"), to)?;
        self.block.reduce(sources, destinations, self.reduction()?);
        Ok(())
    }

    fn group_load(&mut self) -> Result<()> {
        let op = self.op;
        self.set_extent(op)?;
        let switches = &self.tables.buffers[ChannelType::Switch as usize];
        let (group, buffer) =
            op.get("channel_ids").list_of(1)?[0].pick(switches, "switch channels of the block")?;
        let named = op.get("buffer_type");
        if read_buffer(&named)? != buffer {
            return Err(named.invalid(format_args!("the channel is over {buffer}")));
        }
        let from = self.block.range(group, buffer, &op.get("buffer_offset"), Encoding::Plain)?;
        let to = self.range(&op.get("dst_chunk"), OWN)?;
        self.block.reduce(vec![from], vec![to], self.reduction()?);
        Ok(())
    }

    /// Reads an op that copies between this rank and its peers, one range at a time.
    fn copies(&mut self) -> Result<()> {
        let (op, name) = (self.op, self.block.name);
        let (from_form, to_form) = self.block.put_forms(self.kind);
        let (from_role, to_role) = match name {
            "get" => (PEER, OWN),
            _ => ((ChannelType::Local, from_form), (self.kind, to_form)),
        };
        let (sources, targets, ids) =
            (op.get("src_buff"), op.get("dst_buff"), op.get("channel_ids"));
        let targets = targets.list_from(1)?;
        let sources = sources.list_of(if name == "rppkt" { 1 } else { targets.len() })?;
        let ids =
            if self.kind == ChannelType::Port { ids.list_of(targets.len())? } else { Vec::new() };
        let mut channels = Vec::new();
        for (index, (target, source)) in targets.iter().zip(sources.iter().cycle()).enumerate() {
            self.set_extent(source)?;
            let (from, to) = (self.range(source, from_role)?, self.range(target, to_role)?);
            let Some(id) = ids.get(index) else {
                self.block.copy(from, to);
                continue;
            };
            let (channel, peer) = self.channel(id)?;
            if to.owner != Owner::Rank(peer) {
                return Err(id.invalid(format_args!("leads to rank {peer}, and {target} does not")));
            }
            self.block.send(channel, from, to);
            channels.push(channel);
        }
        self.block.end_put(channels);
        Ok(())
    }
}
