//! Decides whether a plan's packets need fences, which is the case if they order anything besides
//! themselves.
//!
//! The checker lets a packet publish everything that its sender has done. That takes a fence, which
//! costs more than the packet. Most plans need none, because their blocks share no plain data. The
//! one exception that is allowed is a load whose value travels in the packets that permit the
//! conflicting store.

use warpweld_plan::limits::MAX_BLOCKS;
use warpweld_plan::program::{Action, BufferType, Extent, Program};

use super::access_map::AccessMap;
use super::steps::{self, ResolvedChunk};

/// If more accesses than this overlap, the search stops and fences are used.
const MAX_OVERLAPPING: usize = 1024;

#[derive(Clone, Copy)]
struct Access {
    /// The rank, the buffer and the offset where the access starts. Offsets keep their order at
    /// every size.
    start: (u32, BufferType, u64),
    end: (u32, BufferType, u64),
    block: (u32, u32),
    stores: bool,
    /// Whether a step with packets makes this store, or makes this load before its block has waited
    /// for anything. Such a load precedes every store that it conflicts with.
    is_ordered_by_packets: bool,
}

pub(super) fn are_needed(program: &Program, accesses: &AccessMap) -> bool {
    program.chunks[BufferType::Packets as usize] > 0
        && (accesses.shares_plain_data || blocks_conflict(program))
}

fn blocks_conflict(program: &Program) -> bool {
    let (mut all, mut open) = (list_accesses(program), Vec::<Access>::new());
    all.sort_by_key(|access| access.start);
    all.into_iter().any(|new| {
        open.retain(|old| old.end > new.start);
        let conflicts = |old: &Access| {
            let is_harmless =
                old.is_ordered_by_packets && new.is_ordered_by_packets && old.stores != new.stores;
            old.block != new.block && (old.stores || new.stores) && !is_harmless
        };
        let found = open.len() > MAX_OVERLAPPING || open.iter().any(conflicts);
        open.push(new);
        found
    })
}

/// Lists all accesses, except the loads that wait for their packets.
fn list_accesses(program: &Program) -> Vec<Access> {
    let mut all = Vec::new();
    for (rank, block, steps) in steps::blocks(program) {
        let (mut has_waited, mut is_sliced) = (false, false);
        for action in steps::flatten(steps).map(|step| &step.action) {
            is_sliced |= matches!(action, Action::Pipeline(_));
            let Some((sides, extent)) = steps::ranges(action) else {
                has_waited |= !matches!(action, Action::Nop);
                continue;
            };
            let extent = if is_sliced { Extent::whole(extent.chunks) } else { extent };
            let is_raw = matches!(action, Action::Send(copy) if !copy.awaits_packets);
            let carries = matches!(action, Action::Move(_)) && steps::has_packets(action);
            let is_early = !has_waited;
            for (ranges, stores) in sides.into_iter().zip([false, true]) {
                for resolved in steps::resolve(program, ranges) {
                    if resolved.buffer_type == BufferType::Packets && !stores && !is_raw {
                        has_waited = true;
                        continue;
                    }
                    let [start, end] =
                        [extent.share, extent.share + 1].map(|share| edge(resolved, extent, share));
                    let is_ordered_by_packets = carries && (stores || is_early);
                    all.push(Access {
                        start,
                        end,
                        block: (rank, block),
                        stores,
                        is_ordered_by_packets,
                    });
                }
            }
        }
    }
    all
}

/// Returns the boundary of a share, in units so small that different boundaries stay different.
fn edge(
    ResolvedChunk { owner, buffer_type, chunk }: ResolvedChunk,
    extent: Extent,
    share: u32,
) -> (u32, BufferType, u64) {
    let units = |chunks: u32| u64::from(chunks) * u64::from(MAX_BLOCKS).pow(2);
    (
        owner,
        buffer_type,
        units(chunk) + units(extent.chunks) * u64::from(share) / u64::from(extent.shares),
    )
}
