//! What the library needs from a device. The CUDA driver and the simulator each provide it.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod share;
pub(crate) mod sim;

use std::any::Any;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use warpweld_simt::bulk::TensorMap;
use warpweld_simt::entry::Entry;

use crate::Result;
use crate::{Target, Traffic};
use share::Share;

/// A `CUstream`, or the number of a simulated stream.
pub(crate) type RawStream = usize;

/// The stream for set-up and teardown. It does not wait for the library's own streams.
pub(crate) const DEFAULT_STREAM: RawStream = 0;

/// CUDA shares memory in blocks of this size, so a smaller allocation would expose its neighbours.
pub(crate) const SHAREABLE_GRANULE: usize = 2 << 20;

/// How a kernel is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaunchConfig {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// Shared memory for each block.
    pub shared_bytes: u32,
    /// Whether it may start before the kernel before it has finished.
    pub dependent: bool,
}

/// What a kernel asks for, once, of a multiprocessor's on-chip memory.
#[derive(Clone, Copy)]
pub(crate) enum SharedMemory {
    /// Up to 48 KiB a block. The driver divides the memory for each launch.
    Default,
    /// The same, with all of it set aside as shared memory. A multiprocessor changes its split only
    /// while it is empty, and takes no kernel that wants more than it has. So kernels ask for this if
    /// blocks which wait could keep out one that they wait for. The driver rounds any lower share
    /// differently from kernel to kernel.
    Most,
    /// The same, with about a quarter. The rest is cache, which loads in flight take room in.
    Quarter,
    /// Up to the most that the GPU allows a block.
    Large,
}

impl SharedMemory {
    /// How much is set aside, if a share is asked for.
    pub fn percent(self) -> u32 {
        if matches!(self, Self::Quarter) { 25 } else { 100 }
    }
}

/// An allocation or an imported mapping, released on drop.
pub(crate) trait Memory: Any + Send + Sync {
    fn address(&self) -> u64;
}

/// Host memory, zero at first, that kernels and copy engines can reach.
pub(crate) trait HostWords: Send + Sync {
    fn address(&self) -> u64;
    fn words(&self) -> &[AtomicU32];
}

/// A loaded kernel.
pub(crate) struct Function {
    pub raw: usize,
    pub _module: Box<dyn Any + Send + Sync>,
}

pub(crate) trait Replay: Send + Sync {
    fn launch(&self, stream: RawStream) -> Result<()>;
}

/// An event that has been recorded. It may outlive its stream.
pub(crate) trait RawEvent: Any + Send + Sync {
    fn synchronize(&self) -> Result<()>;
    /// Both have been reached. `None` if `earlier` comes from another kind of device.
    fn since(&self, earlier: &dyn RawEvent) -> Option<Result<Duration>>;
}

pub(crate) trait Backend: Share + Any + Send + Sync {
    /// Equal for devices whose pointers mean the same, and unique among processes and hosts.
    fn address_space(&self) -> u128;
    /// Equal for handles to the same physical GPU, in any process.
    fn uuid(&self) -> u128;
    fn traffic(&self) -> Option<Traffic>;
    fn borrows_context(&self) -> bool {
        false
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;
    fn host_words(&self, len: usize) -> Result<Box<dyn HostWords>>;

    /// These three run after the stream's earlier work, and return when they are done.
    ///
    /// # Safety
    /// The range is live device memory, and the stream is live.
    unsafe fn write(&self, stream: RawStream, address: u64, data: &[u8]) -> Result<()>;
    unsafe fn read(&self, stream: RawStream, address: u64, data: &mut [u8]) -> Result<()>;
    unsafe fn fill(&self, stream: RawStream, address: u64, word: u32, words: usize) -> Result<()>;

    /// Queues a copy of whole words on a stream that runs no kernels. It waits for nothing.
    ///
    /// # Safety
    /// Both ranges are device memory or [`HostWords`], and live until the stream has done it.
    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// Lets this thread wait for its streams while another thread captures a graph.
    fn ignore_captures(&self) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream>;
    fn destroy_stream(&self, stream: RawStream);
    fn synchronize(&self, stream: RawStream) -> Result<()>;
    fn synchronize_device(&self) -> Result<()>;
    fn record(&self, stream: RawStream) -> Result<Box<dyn RawEvent>>;
    /// Makes the stream's later work wait for the event. The host does not wait.
    fn wait(&self, stream: RawStream, event: &dyn RawEvent) -> Result<()>;
    fn is_capturing(&self, stream: RawStream) -> Result<bool>;
    fn begin_capture(&self, stream: RawStream) -> Result<()>;
    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>>;

    /// Makes a later load of this module quick. Several threads' calls overlap, unlike their loads.
    fn compile(&self, _ptx: &str) -> Result<()> {
        Ok(())
    }

    fn load(&self, entry: &Entry, ptx: &str, shared: SharedMemory) -> Result<Function>;

    /// Describes 16-bit elements for bulk copies. `strides` are bytes, and the last axis is dense.
    /// They and the address are multiples of 16.
    fn tensor_map(&self, address: u64, shape: [u64; 3], strides: [u64; 2]) -> Result<TensorMap>;

    /// # Safety
    /// The kernel's own contract, and `params` are the bytes of its parameter struct.
    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()>;
}

pub(crate) struct Launch<'a> {
    pub entry: &'static Entry,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub function: usize,
    pub target: Target,
    pub config: LaunchConfig,
    pub params: &'a [u8],
}

/// A number that nobody else, in any process, comes up with.
pub(crate) fn unique_number() -> u128 {
    use std::hash::{BuildHasher, RandomState};
    let half = || u128::from(RandomState::new().hash_one(std::process::id()));
    half() << 64 | half()
}
