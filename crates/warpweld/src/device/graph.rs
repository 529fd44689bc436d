//! CUDA graphs: captures a stream's launches, and replays them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::handle::Device;
use super::stream::{Stream, StreamRef};
use crate::backend::RawGraph;
use crate::error::{Error, Result};
use crate::ordering::GraphUses;
use crate::sync::lock;

/// A CUDA graph of captured launches, which can be replayed at almost no cost to the host.
pub struct Graph {
    raw: Box<dyn RawGraph>,
    uses: GraphUses,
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
        let (raw, uses) = self.timeline.end_capture(|| {
            (backend.end_capture(self.timeline.raw), std::mem::take(&mut *lock(&self.graph_uses)))
        });
        enqueued.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(Graph { raw: raw?, uses, device: self.device.clone() })
    }
}

impl Graph {
    /// [Checks](Device::check) the device, and queues the captured launches.
    ///
    /// A replay is ordered against other streams' uses of its buffers and groups, as a launch is. It
    /// is refused if one of them, or an executor that it calls, has been dropped.
    ///
    /// # Safety
    /// The graph borrows nothing. So during this call no other thread may use one of its groups or a
    /// buffer that it writes, nor write or drop anything that it uses. Its raw views and its custom
    /// kernels must meet their safety conditions again.
    pub unsafe fn launch<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.device.check()?;
        // SAFETY: the caller has promised that no other thread uses or drops the graph's operands.
        unsafe { self.launch_unchecked(stream.into()) }
    }

    /// Like [`Self::launch`], but does not check the device.
    ///
    /// # Safety
    /// The graph's operands must meet the conditions of [`Self::launch`].
    pub(crate) unsafe fn launch_unchecked(&self, stream: StreamRef<'_>) -> Result<()> {
        let raw = stream.on(&self.device)?;
        let dropped =
            || Error::argument("graph", "uses a buffer, a group or an executor that was dropped");
        let owners = self.uses.owners().ok_or_else(dropped)?;
        stream.enqueue(&self.device, owners, || self.raw.launch(raw))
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
    use crate::device::simulator::Simulator;

    #[test]
    fn a_panic_ends_the_capture() -> Result<()> {
        let stream = Simulator::new(0)?.device().stream()?;
        let capture = || stream.capture::<Error>(|| panic!("the caller's own"));
        assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());
        stream.synchronize()
    }
}
