//! Counts refused calls, so that a rank which goes on after one is found to be out of step.
//!
//! The count lives in device memory, where a replayed graph sees it too.

use warpweld_kernels::collective::{CountParams, Header, REFUSAL};
use warpweld_kernels::count_handshakes;
use warpweld_simt::warp::WARP_SIZE;

use super::Group;
use crate::device::{LaunchConfig, SharedMemory, Submission, Uses};
use crate::{Device, Result, StreamRef};

#[derive(Default)]
pub(super) struct Refusals {
    /// What has yet to be added to the device's count, for want of a stream that could take the kernel.
    unsent: u32,
    /// Whether the last call was refused, and no retry has been announced.
    last_was_refused: bool,
}

impl Group {
    /// Says that the next call repeats, corrected, the one that was just refused on this rank alone.
    ///
    /// A refused call counts as a call, because nothing else shows whether this rank goes on without it.
    /// So without this, the next call is [`Error::OutOfStep`](crate::Error::OutOfStep) on all ranks,
    /// unless theirs was refused too. After a call that was not refused, this does nothing.
    ///
    /// The refusal and the next call each change the count by a kernel, so a graph must capture both or neither.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// let (x, mut y) = (device.upload(&[1.0f32; 2])?, device.zeros::<f32>(2)?);
    /// if group.rank() == 0 {
    ///     assert!(group.all_reduce(x.view([1, 2])?).launch(&stream).is_err()); // It has no output.
    ///     group.retry();
    /// }
    /// group.all_reduce(x.view([1, 2])?).output(y.view_mut([1, 2])?).launch(&stream)?;
    /// assert_eq!(y.read(&stream)?, [2.0; 2]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn retry(&mut self) {
        let Refusals { unsent, last_was_refused } = &mut self.refusals;
        if std::mem::take(last_was_refused) {
            *unsent = unsent.wrapping_sub(REFUSAL);
        }
    }

    /// Lets `launch` check and enqueue a call of any kind, unless the group has failed.
    #[inline]
    pub(crate) fn call<R>(
        &mut self,
        stream: StreamRef<'_>,
        launch: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.check_poison()?;
        let ready = self.stale.check().and_then(|()| self.send_refusals(stream));
        let outcome = ready.and_then(|()| launch(self));
        self.refusals.last_was_refused = outcome.is_err();
        if outcome.is_err() {
            self.refusals.unsent = self.refusals.unsent.wrapping_add(REFUSAL);
            // If the stream is why the call was refused, the next call sends the count.
            self.send_refusals(stream).ok();
        }
        outcome
    }

    #[inline]
    fn send_refusals(&mut self, stream: StreamRef<'_>) -> Result<()> {
        if self.refusals.unsent == 0 {
            return Ok(());
        }
        // A group without a header has made no call yet that a later one could be confused with.
        if let Some(header) = self.header() {
            let uses = Uses::new(&self.device);
            let stream = self.last_stream().next(&uses, stream)?;
            add_to_count(&self.device, stream, header, self.refusals.unsent)?;
            self.last_stream().launched(stream);
        }
        self.refusals.unsent = 0;
        Ok(())
    }
}

/// Loads the kernel of [`add_to_count`], so that a refusal neither loads nor waits.
pub(crate) fn prepare_count(device: &Device) -> Result<()> {
    device.prepare_with(&count_handshakes.entry, SharedMemory::Most).map(drop)
}

/// Enqueues a change to the count of handshakes in a group's live `header`.
pub(crate) fn add_to_count(
    device: &Device,
    stream: Submission<'_>,
    header: Header,
    addend: u32,
) -> Result<()> {
    let config = LaunchConfig {
        blocks: 1,
        threads: WARP_SIZE,
        cluster: 1,
        shared_bytes: 0,
        dependent: false,
    };
    let params = CountParams { header, addend: addend.into() };
    // SAFETY: the group keeps its header until the device is idle, and the grid is one plain block.
    unsafe { device.launch_with(stream, (&count_handshakes, SharedMemory::Most), config, &params) }
}
