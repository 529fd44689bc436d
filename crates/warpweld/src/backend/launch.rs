//! The description of a loaded kernel, and of one launch of it.

use std::any::Any;

use warpweld_simt::entry::Entry;

use crate::arch::Target;

/// The grid and the attributes of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchConfig {
    /// The number of CTAs in the grid.
    pub blocks: u32,
    /// The number of threads in a CTA.
    pub threads: u32,
    /// The number of CTAs in a cluster.
    pub cluster: u32,
    /// The dynamic shared memory of each CTA.
    pub shared_bytes: u32,
    /// Whether the launch uses PDL, and so may start before the previous kernel has finished.
    pub dependent: bool,
}

/// The shared-memory attribute that a kernel gets when it is loaded.
#[derive(Clone, Copy)]
pub(crate) enum SharedMemory {
    /// A CTA can have up to 48 KiB, and the driver chooses the SM's carveout for each launch.
    Default,
    /// A CTA can have up to 48 KiB, and the carveout is the largest possible.
    ///
    /// An SM changes its carveout only while it is empty, and takes no kernel that wants a larger one.
    /// So kernels ask for this if their spinning CTAs could keep out a kernel that they wait for. The
    /// driver rounds any lower carveout differently from kernel to kernel.
    Most,
    /// A CTA can have up to 48 KiB, and the carveout is about a quarter. The rest is L1 cache, which
    /// loads in flight occupy.
    Quarter,
    /// A CTA can have as much as the GPU allows.
    Large,
}

impl SharedMemory {
    /// The preferred carveout of [`Self::Most`] or [`Self::Quarter`], in percent.
    pub fn percent(self) -> u32 {
        if matches!(self, Self::Quarter) { 25 } else { 100 }
    }
}

/// A loaded kernel.
pub(crate) struct Function {
    /// The `CUfunction`. The simulator has none.
    pub raw: usize,
    /// Keeps the kernel's module loaded.
    pub _module: Box<dyn Any + Send + Sync>,
}

/// Everything that a backend needs to enqueue a kernel.
pub(crate) struct Launch<'a> {
    /// The kernel's name, and the function that the simulator runs.
    pub entry: &'static Entry,
    /// The kernel's [`Function::raw`].
    #[cfg_attr(not(feature = "driver"), expect(dead_code))]
    pub function: usize,
    /// The architecture whose instructions the simulator allows.
    pub target: Target,
    pub config: LaunchConfig,
    /// The bytes of the kernel's parameter struct.
    pub params: &'a [u8],
}
