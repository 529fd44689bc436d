//! An all-reduce whose epilogue is a launch of its own.

use crate::device::Uses;
use crate::ops::collective::call::Call;
use crate::ops::collective::chain::{CallInfo, Launcher};
use crate::{Group, Result, StreamRef};

/// Sums that are on their way into the workspace, from
/// [`AllReduce::launch_deferred`](crate::AllReduce::launch_deferred).
///
/// They are consumed exactly once: by [`finish`](Self::finish), or else when this is dropped. Until
/// then it borrows the group and all operands, so no other call can come between:
///
/// ```compile_fail,E0499
/// # use warpweld::*;
/// fn call(group: &mut Group, x: ViewMut<'_, f32, 2>, stream: &Stream) -> Result<()> {
///     let deferred = group.all_reduce_in_place(x).launch_deferred(stream)?;
///     group.barrier().launch(stream)?;
///     deferred.finish()
/// }
/// ```
///
/// ```compile_fail,E0382
/// # use warpweld::*;
/// fn twice(deferred: Deferred<'_>) -> Result<()> {
///     deferred.finish()?;
///     deferred.finish()
/// }
/// ```
#[must_use = "dropping it launches the epilogue at once"]
pub struct Deferred<'a> {
    pub(super) group: &'a mut Group,
    pub(super) uses: Uses,
    pub(super) stream: StreamRef<'a>,
    pub(super) dependent: bool,
    /// `None` if it is empty or finished.
    pub(super) call: Option<Call>,
    pub(super) info: CallInfo,
}

impl Deferred<'_> {
    /// Enqueues, on the same stream, the kernel that waits for the sums and runs the epilogue. A graph
    /// must capture both launches or neither.
    pub fn finish(mut self) -> Result<()> {
        self.launch()
    }

    fn launch(&mut self) -> Result<()> {
        let Some(call) = self.call.take() else { return Ok(()) };
        let Group { comm, collectives, .. } = self.group;
        comm.workspace_mut()?.defers = false;
        let (stream, finish) =
            ((&self.uses, self.stream), |chain: Launcher<'_>| chain.lamport_finish(&call));
        let launched = collectives.enqueue(comm, stream, self.dependent, &self.info, finish);
        let workspace = comm.workspace()?;
        // The sums stay in their slot, where a later call would take them for its own.
        launched.inspect_err(|error| _ = workspace.status.broken.get_or_init(|| error.clone()))?;
        workspace.check()
    }
}

impl Drop for Deferred<'_> {
    fn drop(&mut self) {
        // An error has poisoned the group, so the next wait reports it.
        self.launch().ok();
    }
}

impl std::fmt::Debug for Deferred<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Deferred").finish_non_exhaustive()
    }
}
