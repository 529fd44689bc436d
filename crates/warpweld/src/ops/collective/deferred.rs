//! An all-reduce whose epilogue is a launch of its own.

use std::sync::Mutex;

use super::call::{Call, CallInfo};
use super::launcher::{LaunchSite, Launcher};
use super::protocols::lamport;
use super::state::Collectives;
use crate::comm::Communicator;
use crate::device::{StreamRef, Uses};
use crate::error::Result;
use crate::sync::lock;

/// Sums that are on their way into the workspace, from
/// [`AllReduce::launch_deferred`](crate::AllReduce::launch_deferred).
///
/// The sums are consumed exactly once: by [`finish`](Self::finish), or else when this value is dropped.
/// Until then it borrows the group and all operands, so no other call of the group can come between:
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
    pub(super) comm: &'a mut Communicator,
    pub(super) collectives: &'a Collectives,
    /// The mutex is never contended. It keeps this type `Sync`.
    pub(super) uses: Mutex<Uses>,
    pub(super) stream: StreamRef<'a>,
    pub(super) dependent: bool,
    /// The call, unless it has no elements or has been finished.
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
        self.comm.workspace_mut()?.defers = false;
        let uses = &*lock(&self.uses);
        let site = LaunchSite { uses, stream: self.stream, dependent: self.dependent };
        let outcome = Launcher::run(self.comm, self.collectives, site, &self.info, |launcher| {
            lamport::two_shot_finish(launcher, &call)
        });
        let workspace = self.comm.workspace()?;
        if let Err(error) = &outcome {
            // The sums stay in their slot, where a later call would take them for its own.
            workspace.status.broken.get_or_init(|| error.clone());
        }
        outcome.and_then(|()| workspace.check())
    }
}

impl Drop for Deferred<'_> {
    fn drop(&mut self) {
        // An error here poisons the group, so the next wait reports it.
        self.launch().ok();
    }
}

impl std::fmt::Debug for Deferred<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Deferred").finish_non_exhaustive()
    }
}

const _: () = {
    const fn is_sync<T: Sync>() {}
    is_sync::<Deferred<'_>>();
};
