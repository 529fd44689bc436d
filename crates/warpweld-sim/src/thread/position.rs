//! A thread's special registers: its indices, its launch's shape and the clock.

use std::time::Duration;

use crate::exec::current::with_current;
use crate::injector::Origin;

/// A thread's indices, and the shape of its launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Position {
    /// The thread's index in its block.
    pub thread: u32,
    /// The number of threads in a block.
    pub threads: u32,
    /// The block's index in the grid.
    pub block: u32,
    /// The number of blocks in the grid.
    pub blocks: u32,
    /// The number of blocks in a cluster.
    pub cluster: u32,
    /// The architecture of the launch: 80 for `sm_80`.
    pub sm: u32,
    /// Whether the target is architecture-specific, as `sm_90a` is.
    pub specific: bool,
}

/// Returns the running thread's position.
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

/// Reads the device clock, which counts only the time in which every thread of the machine was
/// waiting.
pub fn clock() -> Duration {
    with_current(|scheduler, _, _| scheduler.clock)
}
