//! The layout of a rank's workspace: a header of byte offsets that are the same in every group,
//! then areas that hold packs.

use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::opaque_address;
use warpweld_simt::warp::WARP_SIZE;

use crate::element::Element;

/// The most ranks in a group.
pub const MAX_RANKS: u32 = 64;
/// The most blocks in a collective's grid.
pub const MAX_BLOCKS: u32 = 512;

const RUN_BYTES: u32 = WARP_SIZE * size_of::<Line>() as u32;
const PER_RANK_WORDS: u64 = 4 * MAX_RANKS as u64;

/// Two words for each block: the slot of the next one-shot, and whether a wait has expired.
/// With a copy each, blocks need not agree on when everybody has read them.
pub const BLOCK_STATES: u64 = 0;
/// For each of the two-shot's barriers, a word from each rank: how often it has reached it.
pub const BARRIER_FLAGS: [u64; 2] = {
    let first = BLOCK_STATES + 8 * MAX_BLOCKS as u64;
    [first, first + PER_RANK_WORDS]
};
/// A word from each rank, set by its host when it will touch this workspace no more.
pub const DEPARTURES: u64 = BARRIER_FLAGS[1] + PER_RANK_WORDS;
/// The address of every rank's workspace, starting with the next rank's and ending with this one's.
pub const PEERS: u64 = DEPARTURES + PER_RANK_WORDS;
/// How many of this rank's blocks have reached the current barrier.
pub const ARRIVALS: u64 = PEERS + 8 * MAX_RANKS as u64;
/// How many of this rank's waits have expired.
pub const EXPIRIES: u64 = ARRIVALS + 4;
/// Where the areas may start.
pub const HEADER_BYTES: u64 = (EXPIRIES + 4).next_multiple_of(1024);

/// The bytes of an area in which each of `senders` has `cells` packs of `pack_bytes`.
pub const fn area_bytes(senders: u32, cells: u64, pack_bytes: u64) -> u64 {
    senders as u64 * cells.next_multiple_of(WARP_SIZE as u64) * pack_bytes
}

/// The packs of one or more senders, in the order: run of 32 cells, sender, line, cell.
///
/// A warp's access is then contiguous whatever the type, and a cell's senders lie at constant
/// distances, which costs no registers.
#[derive(Clone, Copy)]
pub(super) struct Area {
    /// Its offset in a workspace.
    pub start: u64,
    pub senders: u32,
}

impl Area {
    #[inline(always)]
    pub fn cell<T: Element>(self, workspace: DevPtr<u8>, cell: u32) -> Cell {
        let sender_bytes = T::LINES as u32 * RUN_BYTES;
        let run = u64::from(cell / WARP_SIZE) * u64::from(self.senders * sender_bytes);
        let first = workspace.offset::<Line>(self.start + run).at(cell % WARP_SIZE);
        Cell { first, sender_bytes }
    }
}

/// Every sender's pack at one place in an area.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    first: DevPtr<Line>,
    sender_bytes: u32,
}

impl Cell {
    /// Keeps one address for all lines. LLVM would otherwise compute one for each ahead of a loop.
    #[inline(always)]
    pub fn pinned(self) -> Self {
        Self { first: opaque_address(self.first), ..self }
    }

    #[inline(always)]
    pub fn line(self, sender: u32, line: u32) -> DevPtr<Line> {
        let sender = u64::from(sender) * u64::from(self.sender_bytes);
        self.first.offset(sender + u64::from(line * RUN_BYTES))
    }
}
