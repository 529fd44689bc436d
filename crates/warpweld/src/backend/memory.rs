//! The memory that a backend hands out.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;

/// CUDA shares memory in blocks of this size, so a smaller allocation would expose its neighbours.
pub(crate) const SHAREABLE_GRANULE: usize = 2 << 20;

/// An allocation or an imported mapping of device memory. Dropping it releases it.
pub(crate) trait Memory: Any + Send + Sync {
    /// The device address of the first byte.
    fn address(&self) -> u64;

    /// Where the host can reach the first byte, which it can only on the simulator.
    fn host_pointer(&self) -> Option<NonNull<u8>> {
        None
    }
}

/// Pinned host memory, zero at first, that kernels and copy engines can reach.
pub(crate) trait HostWords: Send + Sync {
    /// The address at which the device sees the words.
    fn address(&self) -> u64;
    /// The words, as the host sees them.
    fn words(&self) -> &[AtomicU32];
}
