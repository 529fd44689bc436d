//! Counts the exchanges between GPUs that a thread's work had to wait for, one after another.

/// What one GPU has sent over its links since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes stored into other GPUs' memory. A multicast store counts once.
    pub remote_bytes_written: u64,
    /// Bytes loaded from other GPUs' memory. A multicast load counts once.
    pub remote_bytes_read: u64,
    /// The longest chain of exchanges, each waiting on the last, that this GPU has seen the end of.
    /// Seeing a peer's store is one, and so are all the remote loads that a thread makes until it
    /// next sees one. Chains end at a process's edge.
    pub round_trips: u32,
}

/// The lengths of the chains of exchanges that end at a thread.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoundTrips {
    /// The longest that the thread has waited for. Its remote loads set out from here.
    awaited: u32,
    /// The longest that ends in one of its remote loads. Those are all in flight together.
    loaded: u32,
}

impl RoundTrips {
    pub(crate) fn after(awaited: u32) -> Self {
        Self { awaited, loaded: 0 }
    }

    /// The chain that the thread's results have behind them.
    pub(crate) fn longest(self) -> u32 {
        self.awaited.max(self.loaded)
    }

    /// Those of a thread that has met another.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { awaited: self.awaited.max(other.awaited), loaded: self.loaded.max(other.loaded) }
    }

    /// The thread has seen a value that took `behind` exchanges to reach it.
    pub(crate) fn observe(&mut self, behind: u32) {
        self.awaited = self.awaited.max(behind);
    }

    /// The thread fetches, over a link, a value that was stored after `behind` exchanges.
    pub(crate) fn load_remote(&mut self, behind: u32) {
        self.loaded = self.loaded.max(self.awaited.max(behind) + 1);
    }
}
