//! A launch that has started, and how far its blocks have come.

use crate::launch::Launch;
use crate::race::boundaries::Boundaries;

pub(crate) struct Grid {
    pub(crate) launch: Launch,
    pub(crate) stream: u64,
    pub(crate) gpu: usize,
    pub(crate) boundaries: Boundaries,
    /// The clusters that are not resident yet. The last one is dispatched first.
    pub(crate) undispatched: Vec<u32>,
    pub(crate) unfinished_clusters: u32,
    /// The number of blocks that have neither executed `griddepcontrol.launch_dependents` nor
    /// exited.
    pub(crate) unreleased_blocks: u32,
    /// The most round trips behind any thread that has exited. They count for the GPU only when the
    /// grid ends, because the grid's other threads have not waited for them.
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
