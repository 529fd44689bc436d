//! Events: points in a stream that the host and other streams can wait for.

use std::time::Duration;

use super::handle::Device;
use super::stream::Stream;
use crate::error::{Error, Result};
use crate::ordering::RecordedEvent;

/// A point in a stream, and the time at which the stream reached it.
pub struct Event {
    recorded: RecordedEvent,
    device: Device,
}

impl Stream {
    /// Queues an event behind everything queued so far. It is refused during a capture.
    pub fn record(&self) -> Result<Event> {
        let recorded = self.timeline.record(self.device.backend())?;
        Ok(Event { recorded, device: self.device.clone() })
    }

    /// Makes this stream's later work wait for the event, which may be another GPU's.
    /// The host does not wait. It is refused during a capture.
    ///
    /// Only raw views and custom kernels need this call. The library orders buffers and groups itself.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// let (first, second) = (device.stream()?, device.stream()?);
    /// second.wait(&first.record()?)?;
    /// second.record()?.synchronize()?; // Both streams have now finished.
    /// # Ok::<(), Error>(())
    /// ```
    pub fn wait(&self, event: &Event) -> Result<()> {
        let _uncaptured = self.timeline.uncaptured()?;
        self.timeline.wait(self.device.backend(), &event.recorded)
    }
}

impl Event {
    /// Waits until the stream has reached the event, then [checks](Device::check) the device.
    pub fn synchronize(&self) -> Result<()> {
        self.recorded.event.synchronize()?;
        self.recorded.clock.finish();
        self.device.check()
    }

    /// [Waits](Self::synchronize) for both events, which come from one device, and returns the time
    /// between them. As with `Instant::duration_since`, that is zero if `earlier` came later.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        earlier.synchronize()?;
        self.synchronize()?;
        let foreign = || Err(Error::argument("earlier", "belongs to another device"));
        self.recorded.event.since(&*earlier.recorded.event).unwrap_or_else(foreign)
    }
}

impl std::fmt::Debug for Event {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Event").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::failures::ErrorFlag;
    use crate::device::simulator::Simulator;

    struct Failed;

    impl ErrorFlag for Failed {
        fn check(&self) -> Result<()> {
            Err(Error::argument("kernel", "has failed"))
        }
    }

    #[test]
    fn every_wait_copy_and_replay_reports_a_failure() -> Result<()> {
        let device = Simulator::new(0)?.device();
        let (stream, mut buffer) = (device.stream()?, device.zeros::<u8>(1)?);
        let (event, graph) = (stream.record()?, stream.capture(|| Ok::<_, Error>(()))?);
        let _flag = device.watch(Failed);
        let outcomes = [
            stream.synchronize(),
            event.synchronize(),
            event.since(&event).map(drop),
            buffer.read(&stream).map(drop),
            buffer.read_range(&stream, 0..1).map(drop),
            buffer.write(&stream, &[1]),
            buffer.write_at(&stream, 0, &[1]),
            // SAFETY: the graph is empty.
            unsafe { graph.launch(&stream) },
        ];
        assert_eq!(outcomes, [(); 8].map(|()| Failed.check()));
        Ok(())
    }
}
