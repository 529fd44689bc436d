//! The header of a rank's workspace, as byte offsets that are the same in every group.

/// The most ranks in a group.
pub const MAX_RANKS: u32 = 64;
/// The most blocks in a grid that waits as a whole.
pub const MAX_BLOCKS: u32 = 512;

/// Words that different threads hammer on are a cache line apart.
const CACHE_LINE: u64 = 128;
const RANKS: u64 = MAX_RANKS as u64;

/// Two words for each block: how many handshakes the rank has made, and whether it is poisoned.
/// With a copy each, blocks need not agree on when everybody has read them.
pub const BLOCK_STATES: u64 = 0;
/// For even and for odd handshakes, a flag that holds each rank's tag.
pub const TAGS: u64 = BLOCK_STATES + 8 * MAX_BLOCKS as u64;
/// A word from each rank, set by its host when it will touch this workspace no more.
pub const DEPARTURES: u64 = TAGS + 2 * 4 * RANKS;
/// The address of every rank's workspace, by rank.
pub const WORKSPACES: u64 = DEPARTURES + 4 * RANKS;
/// How many of this rank's blocks have reached the end of the current kernel.
pub const ARRIVALS: u64 = WORKSPACES + 8 * RANKS;
/// How many of this rank's waits have failed.
pub const FAILURES: u64 = ARRIVALS + CACHE_LINE;
/// Where slots and areas may start.
pub const HEADER_BYTES: u64 = (FAILURES + CACHE_LINE).next_multiple_of(1024);
