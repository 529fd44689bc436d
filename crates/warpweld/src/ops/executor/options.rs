//! What an executor is made for.

use super::Plan;
use super::layout::Layout;
use crate::Result;
use crate::backend::SHAREABLE_GRANULE;

/// How to make an [`Executor`](super::Executor). All ranks must agree on them.
#[derive(Clone, Debug, Hash)]
pub struct ExecutorOptions {
    pub(super) max_message: usize,
    pub(super) staging_limit: usize,
    pub(super) traces: bool,
    /// Odd. Tests lower it, to see the flag wrap.
    pub(crate) last_call: u32,
}

impl ExecutorOptions {
    /// For [messages](Plan::message_sizes) of up to this many bytes.
    pub fn new(max_message_bytes: usize) -> Self {
        let (max_message, staging_limit) = (max_message_bytes, max_message_bytes);
        Self { max_message, staging_limit, traces: false, last_call: u32::MAX - 2 }
    }

    /// Keeps room to copy only messages of up to this many bytes. A larger one is refused unless the
    /// plan can run on the caller's own buffers.
    #[must_use]
    pub fn staging_limit(mut self, bytes: usize) -> Self {
        self.staging_limit = bytes;
        self
    }

    /// Has calls record the time of each op, for [`Executor::chrome_trace`](super::Executor::chrome_trace).
    #[must_use]
    pub fn trace(mut self, traces: bool) -> Self {
        self.traces = traces;
        self
    }

    /// Stands for these options, among ranks.
    pub(super) fn digest(&self) -> u64 {
        let Self { max_message, staging_limit, traces, last_call } = self;
        warpweld_plan::digest(&(max_message, staging_limit, traces, last_call))
    }

    /// The workspace that each rank will allocate for these plans. Multicast may round it up further.
    pub fn workspace_bytes(&self, plans: &[Plan]) -> Result<usize> {
        Ok((Layout::new(plans, self)?.bytes as usize).next_multiple_of(SHAREABLE_GRANULE))
    }
}
