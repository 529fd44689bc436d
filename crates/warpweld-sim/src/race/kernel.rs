//! The identity of a launch in the race check.

/// The host's copies count as the kernels of this stream, which no GPU has.
pub(super) const COPY_STREAM: u32 = 0;

/// One launch of a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(super) name: &'static str,
    pub(crate) gpu: usize,
    pub(crate) stream: u32,
    /// The launch's number. A machine numbers its launches from 1, in the order in which they start.
    pub(super) grid: u32,
}

impl Kernel {
    /// Stands for the host, when one of its copies takes part in a race.
    pub(super) const HOST: Self =
        Self { name: "the host", gpu: usize::MAX, stream: COPY_STREAM, grid: 0 };
}
