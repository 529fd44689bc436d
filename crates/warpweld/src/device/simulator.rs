//! The CPU simulator as a device.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warpweld_sim as sim;
use warpweld_simt::entry::Entry;

use super::backend::{
    Backend, DEFAULT_STREAM, Function, HostWord, Launch, Memory, Placement, RawStream, Replay,
    ShareHandle, Timestamp, unique_number,
};
use super::{Device, DeviceId, DeviceInfo, Target, Traffic};
use crate::{Error, Result, lock};

/// A machine of small, simulated GPUs that runs the real kernels on one CPU core.
///
/// Every access is checked for bounds and alignment, and a deadlock is reported with who waits for
/// what. Ranks may share a simulator, or have one each, in one process or several.
#[derive(Clone)]
pub struct Simulator {
    machine: sim::Machine,
    address_space: u128,
}

impl Simulator {
    /// The seed decides the order in which threads run. Results do not depend on it.
    pub fn new(seed: u64) -> Result<Self> {
        let mut config = sim::Config::default();
        config.seed = seed;
        // The library's own waits all have deadlines.
        config.patience = Duration::MAX;
        Ok(Self {
            machine: sim::Machine::new(config).map_err(failure)?,
            address_space: unique_number(),
        })
    }

    /// Adds a GPU that runs `sm_90` code. [`Device::with_target`] makes it run any other.
    pub fn device(&self) -> Device {
        let info = DeviceInfo {
            name: "CPU simulator".into(),
            simulated: true,
            capability: Target::Sm100a.capability(),
            target: Target::Sm90,
            multiprocessors: self.machine.config().multiprocessors,
            driver_version: None,
            peers: Vec::new(),
            multicast: false,
        };
        let (gpu, uuid) = (self.machine.add_gpu(), unique_number());
        let address_space = self.address_space;
        let backend = SimulatedGpu { gpu, uuid, address_space, streams: Streams::default() };
        Device::new(Arc::new(backend), info, DeviceId(uuid as u64))
    }
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Simulator").finish_non_exhaustive()
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::Simulator { report: cause.to_string() }
}

struct SimulatedGpu {
    gpu: sim::Gpu,
    uuid: u128,
    address_space: u128,
    streams: Streams,
}

struct Queue {
    stream: Arc<sim::Stream>,
    captured: Option<Vec<sim::Launch>>,
}

#[derive(Clone, Default)]
struct Streams(Arc<Mutex<HashMap<RawStream, Queue>>>);

impl Streams {
    fn with<R>(
        &self,
        stream: RawStream,
        action: impl FnOnce(&mut Queue) -> Result<R>,
    ) -> Result<R> {
        let foreign = || Error::argument("stream", "is not a stream of this simulated device");
        action(lock(&self.0).get_mut(&stream).ok_or_else(foreign)?)
    }

    /// The stream itself, for what a GPU would not allow during a capture either.
    fn uncaptured(&self, stream: RawStream) -> Result<Arc<sim::Stream>> {
        self.with(stream, |queue| match queue.captured {
            Some(_) => Err(Error::argument("stream", "is being captured")),
            None => Ok(Arc::clone(&queue.stream)),
        })
    }

    fn launch(&self, stream: RawStream, launch: sim::Launch) -> Result<()> {
        self.with(stream, |queue| {
            let Some(captured) = &mut queue.captured else {
                return queue.stream.launch(launch).map_err(failure);
            };
            captured.push(launch);
            Ok(())
        })
    }
}

impl Backend for SimulatedGpu {
    fn address_space(&self) -> u128 {
        self.address_space
    }

    fn uuid(&self) -> u128 {
        self.uuid
    }

    fn traffic(&self) -> Option<Traffic> {
        let sim::Traffic { remote_bytes_written, remote_bytes_read, round_trips, .. } =
            self.gpu.traffic();
        Some(Traffic { remote_bytes_written, remote_bytes_read, round_trips })
    }

    fn allocate(&self, bytes: usize, placement: Placement) -> Result<Box<dyn Memory>> {
        let allocation = match placement {
            Placement::Private => self.gpu.allocate(bytes),
            Placement::Shareable => self.gpu.allocate_shareable(bytes),
        };
        let refused = |error| failure(format!("cannot allocate {bytes} bytes: {error}"));
        Ok(Box::new(allocation.map_err(refused)?))
    }

    fn host_word(&self) -> Result<Box<dyn HostWord>> {
        Ok(Box::new(self.gpu.allocate_host(size_of::<u32>()).map_err(failure)?))
    }

    fn import(&self, handle: &ShareHandle) -> Result<Box<dyn Memory>> {
        let [pid, fd, ..]: [u32; 16] = bytemuck::cast(*handle);
        let refused = |error| failure(format!("cannot map the memory of process {pid}: {error}"));
        Ok(Box::new(self.gpu.import(sim::ShareHandle { pid, fd }).map_err(refused)?))
    }

    fn reach(&self, _owner: &dyn Backend) -> Result<()> {
        Ok(())
    }

    unsafe fn write(&self, stream: RawStream, address: u64, data: &[u8]) -> Result<()> {
        self.synchronize(stream)?;
        self.gpu.write(address, data).map_err(failure)
    }

    unsafe fn read(&self, stream: RawStream, address: u64, data: &mut [u8]) -> Result<()> {
        self.synchronize(stream)?;
        self.gpu.read(address, data).map_err(failure)
    }

    unsafe fn fill(&self, stream: RawStream, address: u64, word: u32, words: usize) -> Result<()> {
        self.synchronize(stream)?;
        let page = [word; 1024];
        (0..words).step_by(page.len()).try_for_each(|done| {
            let bytes = bytemuck::cast_slice(&page[..page.len().min(words - done)]);
            self.gpu.write(address + 4 * done as u64, bytes).map_err(failure)
        })
    }

    fn create_stream(&self) -> Result<RawStream> {
        let stream = Arc::new(self.gpu.stream());
        let raw = stream.id() as RawStream;
        lock(&self.streams.0).insert(raw, Queue { stream, captured: None });
        Ok(raw)
    }

    fn destroy_stream(&self, stream: RawStream) {
        lock(&self.streams.0).remove(&stream);
    }

    fn synchronize(&self, stream: RawStream) -> Result<()> {
        if stream == DEFAULT_STREAM {
            return Ok(());
        }
        self.streams.uncaptured(stream)?.synchronize().map_err(failure)
    }

    fn synchronize_device(&self) -> Result<()> {
        self.gpu.synchronize().map_err(failure)
    }

    fn record(&self, stream: RawStream) -> Result<Box<dyn Timestamp>> {
        let stream = self.streams.uncaptured(stream)?;
        Ok(Box::new(Recorded { time: stream.record().map_err(failure)?, stream }))
    }

    fn begin_capture(&self, stream: RawStream) -> Result<()> {
        self.streams.uncaptured(stream)?;
        self.streams.with(stream, |queue| Ok(queue.captured.replace(Vec::new()))).map(drop)
    }

    fn end_capture(&self, stream: RawStream) -> Result<Box<dyn Replay>> {
        let launches = self.streams.with(stream, |queue| Ok(queue.captured.take()))?;
        Ok(Box::new(Captured {
            launches: launches.unwrap_or_default(),
            streams: self.streams.clone(),
        }))
    }

    fn load(&self, _entry: &Entry, _ptx: &str) -> Result<Function> {
        Ok(Function { raw: 0, _module: Box::new(()) })
    }

    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()> {
        let Launch { entry, target, geometry, params, .. } = launch;
        let params = params.to_vec();
        // SAFETY: the caller meets the kernel's contract, and the simulator checks every access.
        let body = move || unsafe { (entry.simulate)(&params) };
        let mut launch = sim::Launch::new(entry.name, geometry.blocks, geometry.threads, body);
        launch.sm = target.capability();
        launch.cluster = geometry.cluster;
        launch.shared_bytes = geometry.shared_bytes;
        launch.dependent = geometry.dependent;
        self.streams.launch(stream, launch)
    }
}

impl Memory for sim::Allocation {
    fn address(&self) -> u64 {
        self.address()
    }

    fn export(&self) -> Result<ShareHandle> {
        let handle = self.share().ok_or_else(|| failure("this memory is not shareable"))?;
        let mut words = [0u32; 16];
        words[..2].copy_from_slice(&[handle.pid, handle.fd]);
        Ok(bytemuck::cast(words))
    }
}

impl HostWord for sim::Allocation {
    fn address(&self) -> u64 {
        self.address()
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: a page-aligned word that lives as long as `self`, and is only used atomically.
        unsafe { self.host_pointer().cast().as_ref() }
    }
}

struct Captured {
    launches: Vec<sim::Launch>,
    streams: Streams,
}

impl Replay for Captured {
    fn launch(&self, stream: RawStream) -> Result<()> {
        self.launches.iter().try_for_each(|launch| self.streams.launch(stream, launch.clone()))
    }
}

struct Recorded {
    time: sim::Timestamp,
    stream: Arc<sim::Stream>,
}

impl Recorded {
    fn wait(&self) -> Result<Instant> {
        if self.time.get().is_none() {
            self.stream.synchronize().map_err(failure)?;
        }
        self.time.get().copied().ok_or_else(|| failure("the event was never reached"))
    }
}

impl Timestamp for Recorded {
    fn since(&self, earlier: &dyn Timestamp) -> Option<Result<Duration>> {
        let earlier = (earlier as &dyn Any).downcast_ref::<Self>()?.wait();
        Some(earlier.and_then(|earlier| Ok(self.wait()?.saturating_duration_since(earlier))))
    }
}
