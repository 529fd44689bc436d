//! A kernel that has started.

use crate::launch::Launch;
use crate::race::boundaries::Boundaries;

pub(crate) struct Grid {
    pub(crate) launch: Launch,
    pub(crate) stream: u64,
    pub(crate) gpu: usize,
    pub(crate) boundaries: Boundaries,
    /// Clusters that wait for room, in the order in which they will get it, last first.
    pub(crate) undispatched: Vec<u32>,
    pub(crate) unfinished_clusters: u32,
    /// Blocks that have neither released the kernel's dependents nor exited.
    pub(crate) unreleased_blocks: u32,
    /// The longest chain of its threads so far. Its other threads do not follow on from that.
    pub(crate) round_trips: u32,
}

impl Grid {
    pub(crate) fn new(launch: Launch, stream: u64, gpu: usize, boundaries: Boundaries) -> Self {
        let clusters = launch.blocks / launch.cluster;
        Self {
            stream,
            gpu,
            boundaries,
            undispatched: (0..clusters).collect(),
            unfinished_clusters: clusters,
            unreleased_blocks: launch.blocks,
            round_trips: 0,
            launch,
        }
    }
}
