//! One simulated GPU, with its streams and graphs.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warpweld_sim as sim;
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::entry::Entry;

use super::{failure, share};
use crate::device::Traffic;
use crate::device::backend::{
    Backend, DEFAULT_STREAM, Function, HostWords, Launch, Memory, RawStream, Replay, SharedMemory,
    Timestamp,
};
use crate::{Error, Result, lock};

pub(super) struct SimulatedGpu {
    pub gpu: sim::Gpu,
    uuid: u128,
    address_space: u128,
    streams: Streams,
}

impl SimulatedGpu {
    pub fn new(gpu: sim::Gpu, uuid: u128, address_space: u128) -> Self {
        Self { gpu, uuid, address_space, streams: Streams::default() }
    }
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

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.gpu.allocate(bytes).map_err(share::no_room(bytes))?))
    }

    fn host_words(&self, len: usize) -> Result<Box<dyn HostWords>> {
        Ok(Box::new(Pinned { memory: self.gpu.allocate_host(4 * len).map_err(failure)?, len }))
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

    unsafe fn copy(&self, _: RawStream, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.gpu.transfer(to, from, bytes).map_err(failure)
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

    fn load(&self, _entry: &Entry, _ptx: &str, _: SharedMemory) -> Result<Function> {
        Ok(Function { raw: 0, _module: Box::new(()) })
    }

    fn tensor_map(&self, address: u64, shape: [u64; 3], strides: [u64; 2]) -> Result<TensorMap> {
        Ok(TensorMap::simulated(address, shape, strides))
    }

    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()> {
        let Launch { entry, target, geometry, params, .. } = launch;
        let params = params.to_vec();
        // SAFETY: the caller meets the kernel's contract, and the simulator checks every access.
        let body = move || unsafe { (entry.simulate)(&params) };
        let mut launch = sim::Launch::new(entry.name, geometry.blocks, geometry.threads, body);
        launch.sm = target.capability();
        launch.specific = target.is_specific();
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
}

struct Pinned {
    memory: sim::Allocation,
    len: usize,
}

impl HostWords for Pinned {
    fn address(&self) -> u64 {
        self.memory.address()
    }

    fn words(&self) -> &[AtomicU32] {
        // SAFETY: that many page-aligned words, which live as long as `self`.
        unsafe { std::slice::from_raw_parts(self.memory.host_pointer().cast().as_ptr(), self.len) }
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
