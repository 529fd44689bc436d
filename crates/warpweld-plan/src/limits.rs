//! Limits on a plan, which bound the time and memory that loading and checking take.

/// The maximum size of a file, in bytes.
pub const MAX_FILE_BYTES: usize = 64 << 20;
/// The maximum number of JSON values in a file. Keys count as values.
pub const MAX_VALUES: usize = 1 << 22;
/// The maximum number of fields in one JSON object.
pub const MAX_FIELDS: usize = 1024;
/// The maximum nesting depth of JSON arrays and objects.
pub const MAX_NESTING: usize = 64;
/// The maximum number of ranks in a plan.
pub const MAX_RANKS: u32 = 64;
/// The maximum number of thread blocks on a rank, and so in a thread block group or at a barrier.
pub const MAX_BLOCKS: u32 = 1024;
/// The maximum number of threads in a block.
pub const MAX_THREADS: u32 = 1024;
/// The maximum number of chunks in a buffer.
pub const MAX_CHUNKS: u32 = 1 << 20;
/// The maximum number of channels, semaphores or barriers on a rank, and of switch groups in a
/// plan.
pub const MAX_IDS: u32 = 1 << 16;
/// The maximum initial value of a semaphore.
pub const MAX_SEMAPHORE: u32 = 1 << 30;
/// The maximum number of steps, over all blocks of all ranks.
pub const MAX_STEPS: usize = 1 << 20;
/// The maximum memory that the checker may use to execute one call, in bytes.
pub const MAX_CHECK_BYTES: u64 = 1 << 30;
/// The maximum units of work that the checker may spend on one plan. They take a few seconds.
pub const MAX_CHECK_WORK: u64 = 1 << 29;
