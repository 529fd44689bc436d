//! The symmetric buffers of a group, which calls find by address.

use std::any::Any;
use std::ops::Range;
use std::sync::Weak;

/// A symmetric buffer, as this rank's kernels reach it.
pub(crate) struct Region {
    /// The addresses of this rank's copy.
    pub bytes: Range<u64>,
    /// The device address of a table. It lists where this rank sees each rank's copy, and then where
    /// each rank sees this rank's copy.
    pub table: u64,
    /// The buffer's multicast address, if it has one.
    pub multicast: Option<u64>,
    /// A reference that is dead once the buffer has been dropped.
    pub owner: Weak<dyn Any + Send + Sync>,
}

#[derive(Default)]
pub(crate) struct Regions {
    /// Each region, with a number that is the same on all ranks.
    live: Vec<(u64, Region)>,
    /// The number of regions that have ever been registered.
    registered: u64,
}

impl Regions {
    /// Lets calls find the buffer by an address in it. All ranks register theirs in the same order.
    pub fn register(&mut self, region: Region) {
        self.live.retain(|(_, region)| region.owner.strong_count() > 0);
        self.registered += 1;
        self.live.push((self.registered, region));
    }

    /// The symmetric buffer that contains all these bytes, and its number.
    pub fn find(&self, bytes: Range<u64>) -> Option<&(u64, Region)> {
        self.live.iter().find(|(_, region)| {
            region.bytes.start <= bytes.start
                && bytes.end <= region.bytes.end
                && region.owner.strong_count() > 0
        })
    }
}
