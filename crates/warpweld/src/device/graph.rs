//! Capturing a stream's launches, and replaying them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::usage::Captured;
use super::{Device, Stream, StreamRef};
use crate::backend::Replay;
use crate::{Error, Result};

/// Launches that were captured, and can be replayed at almost no cost to the host.
pub struct Graph {
    replay: Box<dyn Replay>,
    captured: Captured,
    /// Keeps the kernels' modules loaded.
    device: Device,
}

impl Stream {
    /// Records what `enqueue` launches on this stream, without running it.
    ///
    /// Meanwhile the stream refuses waits, copies and events. A buffer, a group or an executor that
    /// is dropped meanwhile is freed when the capture ends.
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
    /// // SAFETY: nothing else uses the three buffers during the call.
    /// unsafe { graph.launch(&stream) }?;
    /// assert_eq!(y.read(&stream)?, [2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn capture<E: From<Error>>(
        &self,
        enqueue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let (backend, _open) = (self.device.backend(), self.device.0.context.open_capture());
        self.timeline.begin_capture(backend)?;
        let enqueued = catch_unwind(AssertUnwindSafe(enqueue));
        let ended = self.timeline.end_capture(backend);
        enqueued.unwrap_or_else(|panic| resume_unwind(panic))?;
        let (replay, captured) = ended?;
        Ok(Graph { replay, captured, device: self.device.clone() })
    }
}

impl Graph {
    /// [Checks](Device::check) the device, and queues the captured launches.
    ///
    /// A replay is ordered against other streams' uses of its buffers and groups, as a launch is. It
    /// is refused if one of them, or an executor that it calls, has been dropped.
    ///
    /// # Safety
    /// The graph borrows nothing, so during this call no other thread may use its groups or a buffer
    /// that it writes, nor write or drop anything that it uses. Its raw views and custom kernels must
    /// meet their contracts again.
    pub unsafe fn launch<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.device.check()?;
        // SAFETY: the caller's duty.
        unsafe { self.launch_unchecked(stream.into()) }
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_unchecked(&self, stream: StreamRef<'_>) -> Result<()> {
        let raw = stream.on(&self.device)?;
        let dropped =
            || Error::argument("graph", "uses a buffer, a group or an executor that was dropped");
        let owners = self.captured.owners().ok_or_else(dropped)?;
        stream.enqueue(&self.device, owners, || self.replay.launch(raw))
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
