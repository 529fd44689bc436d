//! Counts refused calls, so that a rank which carries on after a refusal is found to be out of step.
//!
//! The count lives in device memory, where a replayed graph sees it too.

use warpweld_kernels::collective::{CountParams, Header};
use warpweld_kernels::table::comm::count_handshakes;
use warpweld_simt::warp::WARP_SIZE;

use crate::comm::Communicator;
use crate::device::{Device, StreamRef};
use crate::device::{LaunchConfig, SharedMemory, Submission, Uses};
use crate::error::Result;

/// Lets `launch` check and enqueue a call of any kind, unless the group has failed. If `launch`
/// refuses the call, the refusal is counted.
#[inline]
pub(crate) fn counted_call<R>(
    comm: &mut Communicator,
    stream: StreamRef<'_>,
    launch: impl FnOnce(&mut Communicator) -> Result<R>,
) -> Result<R> {
    comm.check_poison()?;
    let ready = comm.stale.check().and_then(|()| send_refusals(comm, stream));
    let outcome = ready.and_then(|()| launch(comm));
    comm.refusals.last_was_refused = false;
    if outcome.is_err() {
        comm.refusals.count();
        // If the stream is why the call was refused, the next call sends the count.
        send_refusals(comm, stream).ok();
    }
    outcome
}

#[inline]
fn send_refusals(comm: &mut Communicator, stream: StreamRef<'_>) -> Result<()> {
    if comm.refusals.unsent == 0 {
        return Ok(());
    }
    // A group without a header has made no call yet that a later one could be confused with.
    if let Some(header) = comm.header() {
        let uses = Uses::new(&comm.device);
        let stream = comm.last_stream.next(&uses, stream)?;
        add_to_count(&comm.device, stream, header, comm.refusals.unsent)?;
        comm.last_stream.launched(stream);
    }
    comm.refusals.unsent = 0;
    Ok(())
}

/// Loads the kernel of [`add_to_count`] ahead of time, so that a refusal neither loads nor waits.
pub(crate) fn prepare_count(device: &Device) -> Result<()> {
    device.prepare_with(&count_handshakes.entry, SharedMemory::Most).map(drop)
}

/// Enqueues a kernel that adds to the count of handshakes in `header`, which must be a live group's.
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
    // SAFETY: the group keeps its header until the device is idle, and the kernel needs only one warp.
    unsafe { device.launch_with(stream, (&count_handshakes, SharedMemory::Most), config, &params) }
}
