//! Counts the bytes that a GPU moves over its links, and the round trips that its work had to wait
//! for.

/// One GPU's link traffic since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes stored into other GPUs' memory. A multicast store counts once.
    pub remote_bytes_written: u64,
    /// The bytes loaded from other GPUs' memory. A multicast load counts once.
    pub remote_bytes_read: u64,
    /// The length of the longest chain of dependent exchanges that has ended on this GPU. Seeing a
    /// peer's store is one exchange. All remote loads that a thread makes until it next sees such a
    /// store are one more. Chains are not followed into another process.
    pub round_trips: u32,
}

/// The lengths of the longest chains of exchanges that end at one thread.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoundTrips {
    /// The longest chain that the thread has waited for. Its remote loads start from here.
    awaited: u32,
    /// The longest chain that ends in one of the thread's remote loads. Those loads are all in
    /// flight together.
    loaded: u32,
}

impl RoundTrips {
    pub(crate) fn after(awaited: u32) -> Self {
        Self { awaited, loaded: 0 }
    }

    /// The length of the chain that the thread's results depend on.
    pub(crate) fn longest(self) -> u32 {
        self.awaited.max(self.loaded)
    }

    /// The counts of a thread that has synchronized with another thread.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { awaited: self.awaited.max(other.awaited), loaded: self.loaded.max(other.loaded) }
    }

    /// Notes that the thread has seen a value that took `behind` exchanges to reach it.
    pub(crate) fn observe(&mut self, behind: u32) {
        self.awaited = self.awaited.max(behind);
    }

    /// Notes that the thread loads, over a link, a value that was stored after `behind` exchanges.
    pub(crate) fn load_remote(&mut self, behind: u32) {
        self.loaded = self.loaded.max(self.awaited.max(behind) + 1);
    }
}
