//! The plans that come with the library. Each block takes one share of every chunk.

use std::ops::Range;

use super::block::Block;
use super::builder::Builder;
use super::chunks::{Chunks, narrow};
use crate::error::ErrorKind;
use crate::program::Collective;

impl Builder {
    /// A two-shot all-reduce, for bandwidth: each rank reduces its part of every input into every
    /// output.
    pub fn all_reduce(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("allreduce", Collective::AllReduce, ranks, ranks);
        plan.between_handshakes(blocks, |block, rank| {
            let inputs = (0..ranks).map(|peer| Chunks::input(one(rank)).on(peer));
            block.reduce(
                inputs,
                everyone(rank, ranks).map(|peer| Chunks::output(one(rank)).on(peer)),
            );
        })
    }

    /// A one-shot all-reduce, for latency: each rank sends its input to all others as LL packets,
    /// with no handshake.
    pub fn all_reduce_packets(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("allreduce_packets", Collective::AllReduce, ranks, 1);
        plan.each_block(blocks, |block, rank| {
            let input = Chunks::input(0..1);
            block.copy(input, peers(rank, ranks).map(|peer| Chunks::packets(one(rank)).on(peer)));
            // Reducing in rank order gives every rank the same rounding.
            let part = |peer| if peer == rank { input } else { Chunks::packets(one(peer)) };
            block.reduce((0..ranks).map(part), [Chunks::output(0..1)]);
        })
    }

    /// An all-gather: each rank stores its input in every output.
    pub fn all_gather(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("allgather", Collective::AllGather, ranks, 1);
        plan.between_handshakes(blocks, |block, rank| {
            let outputs = everyone(rank, ranks).map(|peer| Chunks::output(one(rank)).on(peer));
            block.copy(Chunks::input(0..1), outputs);
        })
    }

    /// A reduce-scatter: each rank reduces its part of every input.
    pub fn reduce_scatter(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("reducescatter", Collective::ReduceScatter, ranks, ranks);
        plan.between_handshakes(blocks, |block, rank| {
            let inputs = (0..ranks).map(|peer| Chunks::input(one(rank)).on(peer));
            block.reduce(inputs, [Chunks::output(0..1)]);
        })
    }

    /// An all-to-all: each rank stores each part where it belongs. It cannot be in place.
    pub fn all_to_all(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("alltoall", Collective::AllToAll, ranks, ranks);
        plan.between_handshakes(blocks, |block, rank| {
            for peer in everyone(rank, ranks) {
                block.copy(Chunks::input(one(peer)), [Chunks::output(one(rank)).on(peer)]);
            }
        })
    }

    /// A broadcast: each rank passes one part of `root`'s input to all, which spares the root's links.
    pub fn broadcast(ranks: usize, blocks: usize, root: usize) -> Self {
        let plan = Self::new("broadcast", Collective::Broadcast, ranks, ranks);
        plan.between_handshakes(blocks, |block, rank| {
            let outputs = everyone(rank, ranks).map(|peer| Chunks::output(one(rank)).on(peer));
            block.copy(Chunks::input(one(rank)).on(root), outputs);
        })
    }

    /// An all-reduce where rank `r` is on host `hosts[r]`, and hosts may differ in size.
    ///
    /// Each host distributes the chunks among its ranks. A rank reduces its chunks over its host,
    /// exchanges the partial results with their owners on the other hosts, and stores the totals in
    /// every output of its host.
    pub fn all_reduce_across_hosts(hosts: &[usize], blocks: usize) -> Self {
        let mut plan =
            Self::across_hosts("allreduce_across_hosts", Collective::AllReduce, hosts, 1);
        let hosts = plan.hosts.clone();
        let mut ranks: Vec<usize> = (0..hosts.len()).collect();
        ranks.sort_by_key(|&rank| hosts[rank]);
        let nodes: Vec<_> = ranks.chunk_by(|&a, &b| hosts[a] == hosts[b]).collect();
        let chunks = nodes.iter().map(|node| node.len()).max().unwrap_or(0);
        plan.program.chunks[..2].fill(narrow(chunks));
        let owner = |node: usize, chunk: usize| nodes[node][chunk % nodes[node].len()];
        // The scratch chunk in which host `node` keeps the sum of `chunk` over host `from`.
        let sum = |node: usize, chunk: usize, from: usize| {
            let slot = chunk / nodes[node].len() * nodes.len() + from;
            Chunks::scratch(one(slot)).on(owner(node, chunk))
        };
        plan.each_block(blocks, |block, rank| {
            let node = nodes.iter().position(|node| node.contains(&rank)).unwrap_or(0);
            let neighbours = || nodes[node].iter().copied().filter(|&peer| peer != rank);
            let other_nodes = || (0..nodes.len()).filter(|&other| other != node);
            let owned = || (0..chunks).filter(|&chunk| owner(node, chunk) == rank);
            let on_node = |chunks: Chunks| nodes[node].iter().map(move |&peer| chunks.on(peer));
            let mut partners = Vec::new();
            block.signal(neighbours()).wait(neighbours());
            for chunk in owned() {
                let own = sum(node, chunk, node);
                block.reduce(on_node(Chunks::input(one(chunk))), [own]);
                block.copy(own, other_nodes().map(|other| sum(other, chunk, node)));
                partners.extend(other_nodes().map(|other| owner(other, chunk)));
            }
            partners.sort_unstable();
            partners.dedup();
            block.signal(partners.clone()).wait(partners.clone());
            for chunk in owned() {
                let sums = (0..nodes.len()).map(|from| sum(node, chunk, from));
                block.reduce(sums, on_node(Chunks::output(one(chunk))));
            }
            block.signal(neighbours()).flush(partners).wait(neighbours());
        })
    }

    fn each_block(mut self, blocks: usize, write: impl Fn(&mut Block, usize)) -> Self {
        if blocks == 0 {
            self.refuse(ErrorKind::Invalid, "a plan needs a block");
        }
        for rank in 0..self.hosts.len() {
            // Starting at the last block refuses too large a count before anything is written.
            for block in (0..blocks).rev() {
                if self.mistake.is_some() {
                    return self;
                }
                write(self.block(rank, block).share(block, blocks), rank);
            }
        }
        self
    }

    /// Puts a signal and a wait with all peers before and after ops that touch every rank's input
    /// or output.
    fn between_handshakes(self, blocks: usize, write: impl Fn(&mut Block, usize)) -> Self {
        let ranks = self.hosts.len();
        self.each_block(blocks, |block, rank| {
            block.signal(peers(rank, ranks)).wait(peers(rank, ranks));
            write(block, rank);
            block.signal(peers(rank, ranks)).wait(peers(rank, ranks));
        })
    }
}

fn one(chunk: usize) -> Range<usize> {
    chunk..chunk + 1
}

/// Returns the other ranks. Each rank starts at its successor, so that they do not all access the
/// same peer at once.
fn peers(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (rank + 1..ranks).chain(0..rank)
}

/// Returns the other ranks, and then `rank`.
fn everyone(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    peers(rank, ranks).chain([rank])
}
