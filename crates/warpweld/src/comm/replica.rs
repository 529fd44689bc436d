//! One rank's copy of symmetric memory, and a peer's mapping of that copy.

use std::sync::{Arc, OnceLock};

use crate::backend::Memory;
use crate::backend::share::SharedMemory;
use crate::device::Device;

/// A rank's own copy. Ranks in the same address space share it, so it outlives all their kernels.
pub(crate) struct Replica {
    /// Declared first, so that the memory is unbound before it is freed.
    pub multicast: OnceLock<Box<dyn Memory>>,
    pub memory: Box<dyn SharedMemory>,
    pub device: Device,
}

pub(crate) enum Mapping {
    Direct(Arc<Replica>),
    Imported(Box<dyn Memory>),
}
