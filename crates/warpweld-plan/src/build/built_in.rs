//! The plans that come with the library. Each block takes one share of every chunk.

use std::ops::Range;

use super::block::Block;
use super::builder::Builder;
use super::chunks::{Chunks, narrow};
use crate::error::ErrorKind;
use crate::program::Collective;

impl Builder {
    /// An all-reduce for bandwidth: each rank reduces its part of every input into every output.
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

    /// An all-reduce for latency, with no handshake: each rank sends its input to all as packets.
    pub fn all_reduce_packets(ranks: usize, blocks: usize) -> Self {
        let plan = Self::new("allreduce_packets", Collective::AllReduce, ranks, 1);
        plan.each_block(blocks, |block, rank| {
            let input = Chunks::input(0..1);
            block.copy(input, peers(rank, ranks).map(|peer| Chunks::packets(one(rank)).on(peer)));
            // In rank order, so that every rank rounds alike.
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
    /// Each host deals the chunks out among its ranks. A rank reduces its chunks over its host, swaps
    /// them with their owners on the other hosts, and stores the totals in every output of its host.
    pub fn all_reduce_across_hosts(hosts: &[usize], blocks: usize) -> Self {
        let mut plan =
            Self::across_hosts("allreduce_across_hosts", Collective::AllReduce, hosts, 1);
        let hosts = plan.hosts.clone();
        let mut ranks: Vec<usize> = (0..hosts.len()).collect();
        ranks.sort_by_key(|&rank| hosts[rank]);
        let teams: Vec<_> = ranks.chunk_by(|&a, &b| hosts[a] == hosts[b]).collect();
        let chunks = teams.iter().map(|team| team.len()).max().unwrap_or(0);
        plan.program.chunks[..2].fill(narrow(chunks));
        let owner = |team: usize, chunk: usize| teams[team][chunk % teams[team].len()];
        // Where `team` keeps the sum of `chunk` over the team `from`.
        let sum = |team: usize, chunk: usize, from: usize| {
            let slot = chunk / teams[team].len() * teams.len() + from;
            Chunks::scratch(one(slot)).on(owner(team, chunk))
        };
        plan.each_block(blocks, |block, rank| {
            let team = teams.iter().position(|team| team.contains(&rank)).unwrap_or(0);
            let neighbours = || teams[team].iter().copied().filter(|&peer| peer != rank);
            let other_teams = || (0..teams.len()).filter(|&other| other != team);
            let owned = || (0..chunks).filter(|&chunk| owner(team, chunk) == rank);
            let on_team = |chunks: Chunks| teams[team].iter().map(move |&peer| chunks.on(peer));
            let mut partners = Vec::new();
            block.signal(neighbours()).wait(neighbours());
            for chunk in owned() {
                let own = sum(team, chunk, team);
                block.reduce(on_team(Chunks::input(one(chunk))), [own]);
                block.copy(own, other_teams().map(|other| sum(other, chunk, team)));
                partners.extend(other_teams().map(|other| owner(other, chunk)));
            }
            partners.sort_unstable();
            partners.dedup();
            block.signal(partners.clone()).wait(partners.clone());
            for chunk in owned() {
                let sums = (0..teams.len()).map(|from| sum(team, chunk, from));
                block.reduce(sums, on_team(Chunks::output(one(chunk))));
            }
            block.signal(neighbours()).flush(partners).wait(neighbours());
        })
    }

    fn each_block(mut self, blocks: usize, write: impl Fn(&mut Block, usize)) -> Self {
        if blocks == 0 {
            self.refuse(ErrorKind::Invalid, "a plan needs a block");
        }
        for rank in 0..self.hosts.len() {
            // From the last block, so that too many are refused before any is written.
            for block in (0..blocks).rev() {
                if self.mistake.is_some() {
                    return self;
                }
                write(self.block(rank, block).share(block, blocks), rank);
            }
        }
        self
    }

    /// For ops that touch every rank's input or output.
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

/// The other ranks, starting after `rank` so that all do not turn to the same one at once.
fn peers(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    (rank + 1..ranks).chain(0..rank)
}

/// The other ranks, and then `rank`.
fn everyone(rank: usize, ranks: usize) -> impl Iterator<Item = usize> {
    peers(rank, ranks).chain([rank])
}
