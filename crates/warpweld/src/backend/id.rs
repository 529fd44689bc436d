//! Identifiers of contexts, and random identifiers for everything that ranks must tell apart.

use crate::error::{Error, Result};

/// Identifies a CUDA context or a simulated GPU. Memory and streams of two ids cannot be mixed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceId(pub u64);

impl DeviceId {
    /// Refuses an argument whose device, `owner`, is not this one.
    #[inline]
    pub fn check(self, argument: &'static str, owner: Self) -> Result<()> {
        if owner != self {
            return Err(Error::argument(argument, "belongs to another device than the call"));
        }
        Ok(())
    }
}

/// A number that nobody else, in any process, comes up with.
pub(crate) fn unique_number() -> u128 {
    use std::hash::{BuildHasher, RandomState};
    let half = || u128::from(RandomState::new().hash_one(std::process::id()));
    half() << 64 | half()
}
