//! Counts the exchanges between GPUs that a thread's work had to wait for, one after another.

/// The lengths of the chains of exchanges that end at a thread.
#[derive(Clone, Copy, Default)]
pub(crate) struct Trips {
    /// The longest that the thread has waited for. Its remote loads set out from here.
    awaited: u32,
    /// The longest that ends in one of its remote loads. Those are all in flight together.
    pulled: u32,
}

impl Trips {
    pub(crate) fn after(awaited: u32) -> Self {
        Self { awaited, pulled: 0 }
    }

    /// The chain that the thread's results have behind them.
    pub(crate) fn longest(self) -> u32 {
        self.awaited.max(self.pulled)
    }

    /// Those of a thread that has met another.
    pub(crate) fn joined(self, other: Self) -> Self {
        Self { awaited: self.awaited.max(other.awaited), pulled: self.pulled.max(other.pulled) }
    }

    /// The thread has seen a value that took `behind` exchanges to reach it.
    pub(crate) fn see(&mut self, behind: u32) {
        self.awaited = self.awaited.max(behind);
    }

    /// The thread fetches, over a link, a value that was stored after `behind` exchanges.
    pub(crate) fn pull(&mut self, behind: u32) {
        self.pulled = self.pulled.max(self.awaited.max(behind) + 1);
    }
}
