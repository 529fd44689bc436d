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

/// 128 random bits, which no other process or host comes up with.
pub(crate) fn random_id() -> u128 {
    let mut bytes = [0; 16];
    // The standard library's hash maps panic too on a system that has no random source.
    getrandom::fill(&mut bytes).expect("the operating system provides random bytes");
    u128::from_le_bytes(bytes)
}
