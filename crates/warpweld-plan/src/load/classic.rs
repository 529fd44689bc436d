//! Reads the classic format (MSCCL++ up to 0.7), in which a channel binds a local buffer to one of
//! the peer's buffers.

use std::collections::BTreeMap;

use super::block::{BlockWriter, Encoding};
use super::keywords::{ChannelType, LOCAL, MEMORY, PAIRED, PORT, SWITCH, identify, read_buffer};
use super::node::Node;
use crate::error::Result;
use crate::limits::MAX_CHUNKS;
use crate::program::{Action, BufferType, ChunkRef, Extent, Owner, Reduction};

/// The ops of this format, with the channel types that each allows.
const OPS: &[(&[&str], &[ChannelType])] = &[
    (&["nop", "barrier", "copy", "cpkt", "tpkt", "re", "reduce", "rpkt"], LOCAL),
    (&["put", "ppkt", "rppkt", "signal", "wait"], PAIRED),
    (&["pws", "pwsf", "flush"], PORT),
    (&["get", "rs", "rspkt", "rrc", "rrcs"], MEMORY),
    (&["glres"], SWITCH),
];

/// A channel's local buffer, its buffer on the peer, and its type.
type Key = (BufferType, BufferType, ChannelType);

/// The channels of each key: the channel's index on the rank, and the owner of the memory that it
/// reaches.
#[derive(Default)]
struct Channels(BTreeMap<Key, Vec<(u32, Owner)>>);

impl Channels {
    fn pick(&self, key: Key, id: &Node) -> Result<(u32, Owner)> {
        let channels = self.0.get(&key).map_or(&[][..], Vec::as_slice);
        id.pick(channels, "channels with these buffers and this type")
    }
}

pub(super) fn read_rank(block: &mut BlockWriter, gpu: &Node, blocks: &[Node]) -> Result<()> {
    let rank_level = rank_channels(block, &gpu.get("channels"))?;
    for node in blocks {
        let mut channels = Channels::default();
        for entry in node.get("channels").list_or_empty()? {
            let key = key(&entry, ChannelType::read(&entry.get("ctype"))?)?;
            for id in entry.get("cids").list()? {
                channels.0.entry(key).or_default().push(rank_level.pick(key, &id)?);
            }
        }
        for (position, op) in (0..).zip(&node.get("ops").list()?) {
            let (name, kind) = identify(op, "ctype", OPS)?;
            (block.name, block.position) = (name, position);
            OpReader { block, op, kind, channels: &channels }.read()?;
        }
        block.finish(node)?;
    }
    Ok(())
}

fn key(node: &Node, kind: ChannelType) -> Result<Key> {
    Ok((read_buffer(&node.get("src"))?, read_buffer(&node.get("dst"))?, kind))
}

fn rank_channels(block: &mut BlockWriter, list: &Node) -> Result<Channels> {
    let mut channels = Channels::default();
    for entry in list.list_or_empty()? {
        let buffer = |name| read_buffer(&entry.get(name));
        match ChannelType::read(&entry.get("type"))? {
            ChannelType::Local => return Err(entry.get("type").expected("a channel type")),
            ChannelType::Switch => {
                let buffer_type = buffer("buff")?;
                let bound =
                    channels.0.entry((buffer_type, buffer_type, ChannelType::Switch)).or_default();
                for group in entry.get("rankGroups").list()? {
                    bound.push((0, block.bind(&group, buffer_type)?));
                }
            }
            kind => {
                let key = (buffer("srcbuff")?, buffer("dstbuff")?, kind);
                for peer in entry.get("connectedTo").list()? {
                    let (channel, peer) = block.connect(&peer, kind)?;
                    channels.0.entry(key).or_default().push((channel, Owner::Rank(peer)));
                }
            }
        }
    }
    Ok(channels)
}

/// The names of the fields that give the buffers and the channels of an op's inbound or outbound
/// side.
type Side = [&'static str; 2];
const INBOUND: Side = ["i_buff", "i_cids"];
const OUTBOUND: Side = ["o_buff", "o_cids"];

/// The names of the fields that give a local range's buffer and its first chunk.
type Fields = [&'static str; 2];
const SOURCE: Fields = ["srcbuff", "srcoff"];
const DESTINATION: Fields = ["dstbuff", "dstoff"];
const LISTED: Fields = ["buff", "off"];

struct OpReader<'a, 'b> {
    block: &'a mut BlockWriter<'b>,
    op: &'a Node<'a>,
    kind: ChannelType,
    channels: &'a Channels,
}

impl OpReader<'_, '_> {
    fn read(&mut self) -> Result<()> {
        let op = self.op;
        let action = match self.block.name {
            "nop" => Action::Nop,
            "signal" => Action::Signal(self.channels(OUTBOUND)?),
            "wait" => Action::Wait(self.channels(INBOUND)?),
            "flush" => Action::Flush(self.channels(OUTBOUND)?),
            "barrier" => {
                return self.block.barrier(&op.get("barrier_id"), &op.get("nthread_blocks"));
            }
            name => {
                self.block.extent = Extent::whole(op.get("cnt").count(MAX_CHUNKS)?);
                return match name {
                    "put" | "ppkt" | "rppkt" | "pws" | "pwsf" => self.put(),
                    "get" => self.get(),
                    "glres" => self.switch(),
                    _ => self.reduce(),
                };
            }
        };
        self.block.push(action);
        Ok(())
    }

    fn channels(&self, [buffers, ids]: Side) -> Result<Vec<u32>> {
        let key = key(&self.op.get(buffers), self.kind)?;
        let channel = |entry: &Node| Ok(self.channels.pick(key, &entry.get("id"))?.0);
        self.op.get(ids).list()?.iter().map(channel).collect()
    }

    fn remote(&mut self, [buffers, ids]: Side, form: Encoding) -> Result<Vec<ChunkRef>> {
        let key = key(&self.op.get(buffers), self.kind)?;
        let range = |entry: &Node| {
            let (_, peer) = self.channels.pick(key, &entry.get("id"))?;
            self.block.range(peer, key.1, &entry.get("off"), form)
        };
        self.op.get(ids).list_from(1)?.iter().map(range).collect()
    }

    fn local(&mut self, node: &Node, [buffer, start]: Fields, form: Encoding) -> Result<ChunkRef> {
        let owner = Owner::Rank(self.block.rank);
        self.block.range(owner, read_buffer(&node.get(buffer))?, &node.get(start), form)
    }

    /// Reads the local range of each of `count` copies. The earliest MSCCL++ plans have no list,
    /// and give one range for all copies.
    fn ends(
        &mut self,
        list: &'static str,
        one: Fields,
        count: usize,
        form: Encoding,
    ) -> Result<Vec<ChunkRef>> {
        let op = self.op;
        if op.get(list).present().is_none() && op.get(one[0]).present().is_some() {
            return Ok(vec![self.local(op, one, form)?; count]);
        }
        op.get(list).list_of(count)?.iter().map(|entry| self.local(entry, LISTED, form)).collect()
    }

    fn put(&mut self) -> Result<()> {
        let (from_form, to_form) = self.block.put_forms(self.kind);
        let channels = self.channels(OUTBOUND)?;
        let targets = self.remote(OUTBOUND, to_form)?;
        for (index, from) in
            self.ends("srcs", SOURCE, targets.len(), from_form)?.into_iter().enumerate()
        {
            match self.kind {
                ChannelType::Port => self.block.send(channels[index], from, targets[index]),
                _ => self.block.copy(from, targets[index]),
            }
        }
        self.block.end_put(channels);
        Ok(())
    }

    fn get(&mut self) -> Result<()> {
        let sources = self.remote(INBOUND, Encoding::Plain)?;
        let targets = self.ends("dsts", DESTINATION, sources.len(), Encoding::Plain)?;
        for (from, to) in sources.into_iter().zip(targets) {
            self.block.copy(from, to);
        }
        Ok(())
    }

    fn switch(&mut self) -> Result<()> {
        let mut range = |ids, [buffer, start]: Fields| {
            let buffer_type = read_buffer(&self.op.get(buffer))?;
            let key = (buffer_type, buffer_type, ChannelType::Switch);
            let (_, group) = self.channels.pick(key, &self.op.get(ids).list_of(1)?[0].get("id"))?;
            self.block.range(group, buffer_type, &self.op.get(start), Encoding::Plain)
        };
        let (from, to) = (range("i_cids", SOURCE)?, range("o_cids", DESTINATION)?);
        self.block.copy(from, to);
        Ok(())
    }

    /// Reads any op that has one local source and one local destination, and perhaps further
    /// sources or destinations.
    fn reduce(&mut self) -> Result<()> {
        let (op, name) = (self.op, self.block.name);
        let packets_if = |is_packed| if is_packed { Encoding::Packets } else { Encoding::Plain };
        let mut sources = vec![self.local(op, SOURCE, packets_if(name == "cpkt"))?];
        let mut destinations = vec![self.local(op, DESTINATION, packets_if(name == "tpkt"))?];
        let others = packets_if(matches!(name, "rpkt" | "rspkt"));
        if matches!(name, "rrc" | "rrcs") {
            sources.extend(self.remote(INBOUND, others)?);
        } else if !matches!(name, "copy" | "cpkt" | "tpkt") {
            for source in op.get("srcs").list()? {
                sources.push(self.local(&source, LISTED, others)?);
            }
        }
        if others == Encoding::Packets {
            // MSCCL++ adds the plain source last in a sum of packets.
            sources.rotate_left(1);
        }
        if matches!(name, "rs" | "rspkt" | "rrcs") {
            destinations.extend(self.remote(OUTBOUND, others)?);
        }
        self.block.reduce(sources, destinations, Reduction::Sum);
        Ok(())
    }
}
