//! A thread's special registers: its indices, its launch's shape and the clock.

use std::time::Duration;

use crate::exec::current::with_current;
use crate::injector::Origin;

/// Where a thread stands in its launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Position {
    /// Its index in its block.
    pub thread: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Its block's index in the grid.
    pub block: u32,
    /// Blocks in the grid.
    pub blocks: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// The architecture of the launch: 80 for `sm_80`.
    pub sm: u32,
    /// Whether that is the variant for one chip alone, such as `sm_90a`.
    pub specific: bool,
}

/// Where the running thread stands.
#[inline]
pub fn position() -> Position {
    with_current(|scheduler, index, thread| {
        let cluster = &scheduler.clusters[index];
        let (launch, Origin { block, thread, .. }) = (&cluster.launch, cluster.origin(thread));
        Position {
            thread,
            threads: launch.threads,
            block,
            blocks: launch.blocks,
            cluster: launch.cluster,
            sm: launch.sm,
            specific: launch.specific,
        }
    })
}

/// The device clock: the time for which every thread of the machine has been waiting.
pub fn clock() -> Duration {
    with_current(|scheduler, _, _| scheduler.clock)
}
