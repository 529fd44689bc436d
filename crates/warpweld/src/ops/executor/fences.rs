//! Whether a plan's packets have to order anything but themselves.
//!
//! The checker lets a packet prove all that its sender has done. That takes a fence, which costs more
//! than the packet, and most plans can do without: their blocks share no plain data, but for loads
//! whose value is in the packets that permit the store.

use warpweld_plan::limits::MAX_BLOCKS;
use warpweld_plan::program::{Action, Area, Extent, Program};

use super::survey::{self, Place, Survey};

/// With more accesses to one byte, the search is given up for the safe answer.
const MOST_OVERLAPPING: usize = 1024;

#[derive(Clone, Copy)]
struct Access {
    /// The memory, and two offsets in it that keep their order at every size.
    start: (u32, Area, u64),
    end: (u32, Area, u64),
    block: (u32, u32),
    stores: bool,
    /// A store by a step with packets, or a load by one before its block has waited for anything.
    /// The load then precedes every store that it conflicts with.
    is_carried: bool,
}

pub(super) fn are_needed(program: &Program, survey: &Survey) -> bool {
    program.chunks[Area::Packets as usize] > 0
        && (survey.shares_plain_data || blocks_conflict(program))
}

fn blocks_conflict(program: &Program) -> bool {
    let (mut all, mut open) = (accesses(program), Vec::<Access>::new());
    all.sort_by_key(|access| access.start);
    all.into_iter().any(|new| {
        open.retain(|old| old.end > new.start);
        let conflicts = |old: &Access| {
            let is_harmless = old.is_carried && new.is_carried && old.stores != new.stores;
            old.block != new.block && (old.stores || new.stores) && !is_harmless
        };
        let found = open.len() > MOST_OVERLAPPING || open.iter().any(conflicts);
        open.push(new);
        found
    })
}

/// All but the loads that wait for their packets.
fn accesses(program: &Program) -> Vec<Access> {
    let mut all = Vec::new();
    for (rank, block, steps) in survey::blocks(program) {
        let (mut has_waited, mut is_sliced) = (false, false);
        for action in survey::flat(steps).map(|step| &step.action) {
            is_sliced |= matches!(action, Action::Pipeline(_));
            let Some((sides, extent)) = survey::runs(action) else {
                has_waited |= !matches!(action, Action::Nothing);
                continue;
            };
            let extent = if is_sliced { Extent::whole(extent.chunks) } else { extent };
            let is_raw = matches!(action, Action::Send(copy) if !copy.awaits_packets);
            let carries = matches!(action, Action::Move(_)) && survey::has_packets(action);
            let is_early = !has_waited;
            for (runs, stores) in sides.into_iter().zip([false, true]) {
                for place in survey::places(program, runs) {
                    if place.area == Area::Packets && !stores && !is_raw {
                        has_waited = true;
                        continue;
                    }
                    let [start, end] =
                        [extent.share, extent.share + 1].map(|share| edge(place, extent, share));
                    let is_carried = carries && (stores || is_early);
                    all.push(Access { start, end, block: (rank, block), stores, is_carried });
                }
            }
        }
    }
    all
}

/// In units so small that different edges of shares stay different.
fn edge(Place { owner, area, chunk }: Place, extent: Extent, share: u32) -> (u32, Area, u64) {
    let units = |chunks: u32| u64::from(chunks) * u64::from(MAX_BLOCKS).pow(2);
    (owner, area, units(chunk) + units(extent.chunks) * u64::from(share) / u64::from(extent.shares))
}
