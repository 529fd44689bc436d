//! Plants faults in a kernel without touching its source, to show that a test would catch them.

use std::fmt;
use std::sync::Arc;

use crate::access::{Access, Fence};

/// The thread that is about to take a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The name of its launch.
    pub kernel: &'static str,
    /// Its GPU, counted in the order in which they were added to the machine.
    pub gpu: usize,
    /// Its block's index in the grid.
    pub block: u32,
    /// Its index in its block.
    pub thread: u32,
}

/// What a thread is about to do.
#[derive(Debug)]
pub enum Step<'a> {
    /// An access to device memory. Changes to its order, scope and address take effect.
    Access(&'a mut Access),
    /// A fence. It may be replaced by another, or dropped by leaving `None`.
    Fence(&'a mut Option<Fence>),
}

type Hook = dyn Fn(Origin, Step<'_>) + Send + Sync;

/// Sees every step before it happens, and may change it. See [`Config`](crate::Config).
#[derive(Clone)]
pub struct FaultInjector(pub(crate) Arc<Hook>);

impl FaultInjector {
    /// `hook` runs on the machine's own thread, and must not call into the simulator.
    pub fn new(hook: impl Fn(Origin, Step<'_>) + Send + Sync + 'static) -> Self {
        Self(Arc::new(hook))
    }
}

impl fmt::Debug for FaultInjector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("FaultInjector").finish_non_exhaustive()
    }
}
