//! Adds the synchronisation that a plan lacks, as ordinary channels and steps.
//!
//! A handshake is one signal between two blocks, on a channel of its own. So it needs no barrier,
//! and it delays only the block that must wait.

use std::collections::BTreeMap;
use std::mem;

use super::back_to_back::MissingSync;
use super::verdict::Additions;
use crate::program::{Action, BufferType, ChunkRef, Move, Owner, Program, Step};

/// A rank, and one of its blocks.
type BlockId = (u32, u32);

/// The channels of the steps that are added to a block, in the order in which they run. Each pair
/// holds the signals, and then the waits.
#[derive(Default)]
struct AddedSteps {
    opening: [Vec<u32>; 2],
    flush: Vec<u32>,
    closing: [Vec<u32>; 2],
}

pub(super) fn add_missing_sync(
    program: &mut Program,
    mut needs: MissingSync,
    added: &mut Additions,
) {
    // Handshakes for the callers' buffers often make scratch safe too, so they go first.
    if needs.are_buffers_safe() {
        needs.openings = needs.reuses;
    }
    added.opening |= !needs.openings.is_empty();
    added.closing |= !needs.closings.is_empty();
    added.flush |= !needs.flushes.is_empty();
    let hosts = hosts(program);
    let mut added_steps = BTreeMap::<BlockId, AddedSteps>::new();
    let mut channels = BTreeMap::new();
    let mut link = |(rank, block, peer): (u32, u32, u32)| {
        let blocks = program.ranks[peer as usize].blocks.len() as u32;
        let (near, far) = ((rank, block), (peer, block % blocks));
        let is_port = hosts[rank as usize] != hosts[peer as usize];
        let ends =
            *channels.entry((near, far)).or_insert_with(|| program.connect(rank, peer, is_port));
        channels.insert((far, near), [ends[1], ends[0]]);
        [(near, ends[0]), (far, ends[1])]
    };
    for need in needs.openings {
        let [waiter, signaller] = link(need);
        for (side, (block, channel)) in [signaller, waiter].into_iter().enumerate() {
            added_steps.entry(block).or_default().opening[side].push(channel);
        }
    }
    for need in needs.closings {
        for (side, (block, channel)) in link(need).into_iter().enumerate() {
            added_steps.entry(block).or_default().closing[side].push(channel);
        }
    }
    for (rank, block, channel) in needs.flushes {
        added_steps.entry((rank, block)).or_default().flush.push(channel);
    }
    for ((rank, block), AddedSteps { opening, flush, closing }) in added_steps {
        let steps = &mut program.ranks[rank as usize].blocks[block as usize];
        // The opening signals of an earlier repair stay ahead of these waits. Otherwise two blocks
        // could wait for each other.
        let signals = steps.iter().take_while(|step| step.name == OPENING[0]).count();
        steps.splice(signals..signals, handshake(OPENING, opening));
        steps.extend(added_step("flush", Action::Flush(flush)));
        steps.extend(handshake(CLOSING, closing));
    }
}

const OPENING: [&str; 2] = ["opening signal", "opening wait"];
const CLOSING: [&str; 2] = ["closing signal", "closing wait"];

fn handshake(
    names: [&'static str; 2],
    [signals, waits]: [Vec<u32>; 2],
) -> impl Iterator<Item = Step> {
    let signal = added_step(names[0], Action::Signal(signals));
    signal.into_iter().chain(added_step(names[1], Action::Wait(waits)))
}

fn added_step(name: &'static str, action: Action) -> Option<Step> {
    (!action.ids().is_empty()).then_some(Step { action, name, op: None })
}

/// Returns a label for each rank. Ranks between which the plan needs peer access get the same
/// label.
fn hosts(program: &Program) -> Vec<u32> {
    let mut hosts: Vec<u32> = (0..program.ranks.len() as u32).collect();
    let mut unite = |a: u32, b: u32| {
        let (kept, lost) = (hosts[a as usize], hosts[b as usize]);
        if kept != lost {
            hosts.iter_mut().filter(|host| **host == lost).for_each(|host| *host = kept);
        }
    };
    for members in &program.groups {
        members.iter().for_each(|&member| unite(members[0], member));
    }
    for (rank, rank_program) in (0..).zip(&program.ranks) {
        let channels = rank_program.channels.iter().filter(|channel| !channel.is_port);
        channels.for_each(|channel| unite(rank, channel.peer));
        let mut steps: Vec<&Step> = rank_program.blocks.iter().flatten().collect();
        while let Some(step) = steps.pop() {
            match &step.action {
                Action::Pipeline(pipeline) => steps.extend(&pipeline.steps),
                Action::Move(data) => {
                    for range in data.sources.iter().chain(&data.destinations) {
                        unite(rank, program.owners(&range.owner)[0]);
                    }
                }
                _ => {}
            }
        }
    }
    hosts
}

/// Splits each move that stores both local plain data and packets, so that the packets are stored
/// in a second step. A reader of the packets then knows that the plain data is there. Returns
/// whether any move was split.
pub(super) fn split_stores(program: &mut Program) -> bool {
    let mut has_split = false;
    for (rank, rank_program) in (0..).zip(&mut program.ranks) {
        for steps in &mut rank_program.blocks {
            for mut step in mem::take(steps) {
                let second = match &mut step.action {
                    Action::Move(data) => split_off_packets(data, rank),
                    _ => None,
                };
                has_split |= second.is_some();
                let second = second.map(|data| Step { action: Action::Move(data), ..step });
                steps.push(step);
                steps.extend(second);
            }
        }
    }
    has_split
}

fn split_off_packets(data: &mut Move, rank: u32) -> Option<Move> {
    let (packets, plain): (Vec<ChunkRef>, Vec<ChunkRef>) =
        data.destinations.iter().partition(|range| range.buffer_type == BufferType::Packets);
    let own =
        *plain.iter().find(|range| range.owner == Owner::Rank(rank) && !packets.is_empty())?;
    data.destinations = plain;
    Some(Move { sources: vec![own], destinations: packets, ..*data })
}
