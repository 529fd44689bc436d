//! Streams: the library's own, and those that an engine lends.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use super::handle::Device;
use crate::backend::{DeviceId, RawStream};
use crate::error::Result;
use crate::ordering::{GraphUses, Owner, Timeline};
use crate::sync::lock;

/// A queue of work that runs in order, and independently of CUDA's default stream.
///
/// A [`Buffer`](crate::Buffer) or a [`Group`](crate::Group) may move between streams freely. Where two
/// uses would race, the stream of the later use first waits for an event on that of the earlier.
///
/// Dropping a stream waits for nothing. Its queued work still runs.
pub struct Stream {
    pub(super) device: Device,
    pub(super) timeline: Arc<Timeline>,
    /// The buffers and groups that the launches of an open capture have used so far.
    pub(super) graph_uses: Mutex<GraphUses>,
}

/// A [`Stream`] or an engine's own `CUstream`, on loan to an operation.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(super) raw: RawStream,
    /// The stream itself, unless it is the engine's.
    pub(super) owned: Option<&'a Stream>,
}

impl Device {
    /// Creates a stream.
    pub fn stream(&self) -> Result<Stream> {
        let timeline = Timeline::new(self.backend().create_stream()?);
        Ok(Stream { timeline, device: self.clone(), graph_uses: Mutex::default() })
    }
}

impl Stream {
    /// Waits for everything queued so far, then [checks](Device::check) the device.
    pub fn synchronize(&self) -> Result<()> {
        StreamRef::from(self).synchronize(&self.device)?;
        self.device.check()
    }

    /// The `CUstream`, for other libraries to queue work on. On the simulator it is only a number.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.timeline.raw)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.timeline.destroy(self.device.backend());
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Stream({:#x} on {})", self.timeline.raw, self.device.info())
    }
}

impl StreamRef<'_> {
    /// Borrows a `CUstream`.
    ///
    /// # Safety
    /// - The stream must belong to the context of the device that it is used with, and must outlive
    ///   the `StreamRef`.
    /// - The library does not touch the stream afterwards, so it cannot make another stream wait for
    ///   it. The caller must order later work on other streams behind the work that was queued here,
    ///   wherever the two share a group, or memory that one of them writes.
    /// - If the engine captures a graph from the stream, the engine must order the replays. All that
    ///   the captured launches use, including a [`Device`] of their context, must outlive the replays.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self { raw: stream.expose_provenance(), owned: None }
    }

    #[inline]
    pub(super) fn check_device(self, device: DeviceId) -> Result<()> {
        self.owned.map_or(Ok(()), |stream| device.check("stream", stream.device.0.id))
    }

    /// Returns the raw handle, unless the stream is known to belong to another device.
    pub(crate) fn on(self, device: &Device) -> Result<RawStream> {
        self.check_device(device.0.id).map(|()| self.raw)
    }

    /// Waits for everything queued so far. No other stream needs to wait for that work afterwards.
    pub(crate) fn synchronize(self, device: &Device) -> Result<()> {
        let raw = self.on(device)?;
        self.finish(|| device.backend().synchronize(raw))
    }

    /// Runs `wait`, which must return only once the stream has finished its earlier work.
    pub(super) fn finish(self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        match self.owned {
            Some(stream) => stream.timeline.synchronize(wait),
            None => wait(),
        }
    }

    /// Orders the stream behind the other users of the buffers `owners`, then runs `enqueue`. During
    /// a capture it only collects the buffers, which each replay of the graph is then ordered by.
    #[inline]
    pub(super) fn enqueue(
        self,
        device: &Device,
        mut owners: impl Iterator<Item = Owner>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let backend = device.backend();
        let Some(Stream { timeline, graph_uses, .. }) = self.owned else {
            owners.try_for_each(|owner| owner.use_on_borrowed(backend, self.raw))?;
            return enqueue();
        };
        let current = timeline.current();
        if current.is_capturing {
            owners.for_each(|owner| lock(graph_uses).add(owner));
        } else {
            owners.try_for_each(|owner| owner.use_on(backend, timeline, current.epoch))?;
        }
        enqueue()
    }
}

impl<'a> From<&'a Stream> for StreamRef<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self { raw: stream.timeline.raw, owned: Some(stream) }
    }
}
