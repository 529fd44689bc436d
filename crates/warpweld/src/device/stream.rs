//! Streams, and the events and graphs that are made from them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use super::backend::{RawStream, Replay, Timestamp};
use super::{Device, DeviceId};
use crate::{Error, Result};

/// A queue of work that runs in order, and independently of CUDA's default stream.
#[derive(Debug)]
pub struct Stream {
    device: Device,
    raw: RawStream,
}

/// A [`Stream`] or an engine's own `CUstream`, on loan to an operation.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    raw: RawStream,
    owner: Option<DeviceId>,
    borrow: PhantomData<&'a Stream>,
}

impl Device {
    /// Makes a stream.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream { raw: self.backend().create_stream()?, device: self.clone() })
    }
}

impl Stream {
    /// Waits for everything queued so far, then [checks](Device::check) the device.
    pub fn synchronize(&self) -> Result<()> {
        self.device.backend().synchronize(self.raw)?;
        self.device.check()
    }

    /// The `CUstream`, for other libraries to queue work on. On the simulator it is only a number.
    pub fn as_raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.raw)
    }

    /// Queues the taking of a time.
    pub fn record(&self) -> Result<Event> {
        Ok(Event { timestamp: self.device.backend().record(self.raw)? })
    }

    /// Records what `enqueue` launches on this stream, without running it.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (codes, scale) = (device.upload(&[4i8])?, device.upload(&[DecodeScale(0.5)])?);
    /// let mut y = device.zeros::<f32>(1)?;
    /// device.prepare_format::<f32>(Format::Int8)?;
    /// let from = Quantized::int8(codes.view([1])?, scale.view([1])?);
    /// let graph = stream.capture(|| device.dequantize(from, y.view_mut([1])?).launch(&stream))?;
    /// assert_eq!(y.read(&stream)?, [0.0]);
    /// // SAFETY: the three buffers still exist.
    /// unsafe { graph.launch(&stream) }?;
    /// assert_eq!(y.read(&stream)?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn capture<E: From<Error>>(
        &self,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        self.device.backend().begin_capture(self.raw)?;
        let enqueued = catch_unwind(AssertUnwindSafe(enqueue));
        let replay = self.device.backend().end_capture(self.raw);
        enqueued.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(Graph { replay: replay?, device: self.device.clone() })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.device.backend().destroy_stream(self.raw);
    }
}

impl StreamRef<'_> {
    /// Borrows a `CUstream`.
    ///
    /// # Safety
    /// It must belong to the context of the device that it is used with, and outlive the loan.
    pub unsafe fn from_raw(stream: *mut c_void) -> Self {
        Self { raw: stream.expose_provenance(), owner: None, borrow: PhantomData }
    }

    /// The handle, unless the stream is known to belong to another device.
    pub(crate) fn on(self, device: &Device) -> Result<RawStream> {
        device.check_owner("stream", self.owner).map(|()| self.raw)
    }
}

impl<'a> From<&'a Stream> for StreamRef<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self { raw: stream.raw, owner: Some(stream.device.0.id), borrow: PhantomData }
    }
}

/// The time at which a stream reached a point.
pub struct Event {
    timestamp: Box<dyn Timestamp>,
}

impl Event {
    /// Waits for both events, which come from one device, and gives the time between them.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let foreign = || Err(Error::argument("earlier", "belongs to another device"));
        self.timestamp.since(&*earlier.timestamp).unwrap_or_else(foreign)
    }
}

/// Launches that were captured, and can be replayed at almost no cost to the host.
pub struct Graph {
    replay: Box<dyn Replay>,
    device: Device,
}

impl Graph {
    /// Queues the captured launches.
    ///
    /// # Safety
    /// Every buffer, group, executor and custom kernel that they use must still exist, and no other
    /// stream may be running a call of one of those groups.
    pub unsafe fn launch<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.replay.launch(stream.into().on(&self.device)?)
    }
}

impl std::fmt::Debug for Event {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Event").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Graph").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Simulator;

    #[test]
    fn a_panic_ends_the_capture() -> Result<()> {
        let stream = Simulator::new(0)?.device().stream()?;
        let capture = || stream.capture::<Error>(|| panic!("the caller's own"));
        assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());
        stream.synchronize()
    }
}
