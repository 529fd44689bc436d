//! Pairs the channels that ranks declare, and matches their switch groups.

use std::collections::BTreeMap;

use super::node::Node;
use crate::error::Result;
use crate::limits::MAX_IDS;
use crate::program::{BufferType, Channel, Program};

/// The switch channels that the ranks have declared so far.
#[derive(Default)]
pub(super) struct Links {
    group_ids: BTreeMap<Vec<u32>, u32>,
    /// For each group, the buffers that each member binds to it, in file order.
    bound: Vec<Vec<Vec<BufferType>>>,
}

impl Links {
    /// Declares a switch channel of `rank`, and returns the index of its group.
    pub fn bind(
        &mut self,
        program: &mut Program,
        rank: u32,
        buffer_type: BufferType,
        node: &Node,
    ) -> Result<u32> {
        let mut members = 0u64;
        for member in node.list()? {
            let bit = 1 << member.index(program.ranks.len(), "ranks")?;
            if members & bit != 0 {
                return Err(member.invalid("is in the group twice"));
            }
            members |= bit;
        }
        let members: Vec<u32> = (0..u64::BITS).filter(|rank| members >> rank & 1 == 1).collect();
        let Ok(place) = members.binary_search(&rank) else {
            return Err(node.invalid(format_args!("lacks rank {rank}, which declares the group")));
        };
        let group = *self.group_ids.entry(members).or_insert_with_key(|members| {
            program.groups.push(members.clone());
            self.bound.push(vec![Vec::new(); members.len()]);
            program.groups.len() as u32 - 1
        });
        node.within(program.groups.len() as u64, MAX_IDS)?;
        self.bound[group as usize][place].push(buffer_type);
        Ok(group)
    }

    /// Pairs each channel with the peer's channel, in file order. Call this after all ranks have
    /// been read.
    pub fn join(self, program: &mut Program, gpus: &[Node]) -> Result<()> {
        for (members, bound) in program.groups.iter().zip(&self.bound) {
            if let Some(odd) = bound.iter().position(|buffers| *buffers != bound[0]) {
                return Err(gpus[members[odd] as usize].get("channels").invalid(format_args!(
                    "the switch channels over ranks {members:?} differ from rank {}'s",
                    members[0]
                )));
            }
        }
        let ranks = program.ranks.len();
        let lane = |from: usize, to: usize, is_port| (from * ranks + to) * 2 + usize::from(is_port);
        let mut ends = vec![Vec::new(); 2 * ranks * ranks];
        for (rank, rank_program) in program.ranks.iter().enumerate() {
            for (index, channel) in (0..).zip(&rank_program.channels) {
                ends[lane(rank, channel.peer as usize, channel.is_port)].push(index);
            }
        }
        let mut ends: Vec<_> = ends.into_iter().map(Vec::into_iter).collect();
        for (rank, rank_program) in program.ranks.iter_mut().enumerate() {
            for Channel { peer, peer_end, is_port } in &mut rank_program.channels {
                *peer_end = ends[lane(*peer as usize, rank, *is_port)].next();
            }
        }
        Ok(())
    }
}
