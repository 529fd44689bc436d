//! Limits on a plan, which bound the time and memory that loading and checking take.

/// Bytes in a file.
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// JSON values in a file.
pub const MAX_VALUES: usize = 1 << 22;
/// Fields in one JSON object.
pub const MAX_FIELDS: usize = 1024;
/// JSON arrays and objects inside one another.
pub const MAX_NESTING: usize = 64;
/// Ranks in a plan.
pub const MAX_RANKS: u32 = 64;
/// Blocks on a rank, and so in a thread block group or at a barrier.
pub const MAX_BLOCKS: u32 = 1024;
/// Threads in a block.
pub const MAX_THREADS: u32 = 1024;
/// Chunks in a buffer.
pub const MAX_CHUNKS: u32 = 1 << 20;
/// Channels, semaphores or barriers on a rank, and switch groups in a plan.
pub const MAX_IDS: u32 = 1 << 16;
/// A semaphore's initial value.
pub const MAX_SEMAPHORE: u32 = 1 << 30;
/// Steps in all blocks of all ranks.
pub const MAX_STEPS: usize = 1 << 20;
/// Bytes that the checker may set aside to follow one call.
pub const MAX_CHECK_BYTES: u64 = 1 << 30;
/// Units of the checker's work on one plan, which come to a few seconds.
pub const MAX_CHECK_WORK: u64 = 1 << 29;
