//! The options of an executor, and of its calls.

/// The options of an [`Executor`](crate::plan::Executor). All ranks must pass the same.
#[derive(Clone, Debug, Hash)]
pub struct ExecutorOptions {
    pub(super) max_message: usize,
    pub(super) staging_limit: usize,
    pub(super) traces: bool,
    /// The odd count of calls after which the packets' flag wraps. Tests lower it to exercise the
    /// wrap.
    pub(crate) last_call: u32,
}

impl ExecutorOptions {
    /// Returns the options for [messages](crate::plan::Plan::message_sizes) of up to this many
    /// bytes.
    pub fn new(max_message_bytes: usize) -> Self {
        let (max_message, staging_limit) = (max_message_bytes, max_message_bytes);
        Self { max_message, staging_limit, traces: false, last_call: u32::MAX - 2 }
    }

    /// Sizes the staging buffers for messages of up to this many bytes. A larger message is refused
    /// unless the plan can run directly on the caller's buffers.
    #[must_use]
    pub fn staging_limit(mut self, bytes: usize) -> Self {
        self.staging_limit = bytes;
        self
    }

    /// Makes calls record the time of each op, for
    /// [`Executor::chrome_trace`](crate::plan::Executor::chrome_trace).
    #[must_use]
    pub fn trace(mut self, traces: bool) -> Self {
        self.traces = traces;
        self
    }

    /// Hashes these options, so that ranks can compare them.
    pub(super) fn digest(&self) -> u64 {
        let Self { max_message, staging_limit, traces, last_call } = self;
        warpweld_plan::digest(&(max_message, staging_limit, traces, last_call))
    }
}

/// The width of the loads and stores of LL packets: MSCCL++'s `LL8Packet` or `LL16Packet`. Both
/// leave the same bytes in memory, so ranks may choose differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "PacketType")]
pub enum Packet {
    /// An 8-byte access, with 4 bytes of data and a flag.
    Ll8,
    /// A 16-byte access, with 8 bytes of data and two flags.
    #[default]
    Ll16,
}

impl Packet {
    /// Returns the number of bytes of data in one packet.
    pub(super) fn payload_bytes(self) -> u64 {
        if self == Self::Ll8 { 4 } else { 8 }
    }
}
