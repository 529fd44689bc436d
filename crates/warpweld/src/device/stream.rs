//! Streams, the library's own and those that an engine lends.

use std::ffi::c_void;
use std::sync::Arc;

use super::timeline::Timeline;
use super::usage::Owner;
use super::{Device, DeviceId};
use crate::backend::RawStream;
use crate::{Result, lock};

/// A queue of work that runs in order, and independently of CUDA's default stream.
///
/// A [`Buffer`](crate::Buffer) or a [`Group`](crate::Group) may move between streams freely: where two
/// uses would race, the later one's stream first waits for an event on the earlier one's.
///
/// Dropping a stream waits for nothing. Its queued work still runs.
pub struct Stream {
    pub(super) device: Device,
    pub(super) timeline: Arc<Timeline>,
}

/// A [`Stream`] or an engine's own `CUstream`, on loan to an operation.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(super) raw: RawStream,
    pub(super) owned: Option<&'a Stream>,
}

impl Device {
    /// Makes a stream.
    pub fn stream(&self) -> Result<Stream> {
        let timeline = Timeline::new(self.backend().create_stream()?);
        Ok(Stream { timeline, device: self.clone() })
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
    /// It must belong to the context of the device that it is used with, and outlive the loan.
    ///
    /// The library does not touch it after the loan, so it cannot make another stream wait for it.
    /// The caller orders later work on other streams behind what was queued here, wherever the two
    /// share a group, or memory that one of them writes.
    ///
    /// A graph that the engine captures of it is the engine's to order. What its launches use,
    /// including a [`Device`] of their context, must outlive its replays.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self { raw: stream.expose_provenance(), owned: None }
    }

    #[inline]
    pub(super) fn check_device(self, device: DeviceId) -> Result<()> {
        self.owned.map_or(Ok(()), |stream| device.check("stream", stream.device.0.id))
    }

    /// The handle, unless the stream is known to belong to another device.
    pub(crate) fn on(self, device: &Device) -> Result<RawStream> {
        self.check_device(device.0.id).map(|()| self.raw)
    }

    /// Waits for everything queued so far, so that no other stream needs to.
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

    /// Orders the stream behind the other users of some buffers, then lets `enqueue` use them.
    #[inline]
    pub(super) fn enqueue(
        self,
        device: &Device,
        mut owners: impl Iterator<Item = Owner>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let backend = device.backend();
        let Some(Stream { timeline, .. }) = self.owned else {
            owners.try_for_each(|owner| owner.use_on_borrowed(backend, self.raw))?;
            return enqueue();
        };
        let current = timeline.current();
        match &current.capture {
            Some(captured) => owners.for_each(|owner| lock(captured).add(owner)),
            None => owners.try_for_each(|owner| owner.use_on(backend, timeline, current.epoch))?,
        }
        enqueue()
    }
}

impl<'a> From<&'a Stream> for StreamRef<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self { raw: stream.timeline.raw, owned: Some(stream) }
    }
}
