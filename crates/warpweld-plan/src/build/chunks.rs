//! The operands of the builder's ops.

use std::ops::Range;

use crate::program::BufferType;

/// A range of consecutive chunks in one buffer. They are on the rank that runs the op, unless
/// [`on`](Self::on) names another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Chunks {
    pub(super) rank: Option<u32>,
    pub(super) buffer_type: BufferType,
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Chunks {
    fn new(buffer_type: BufferType, Range { start, end }: Range<usize>) -> Self {
        Self { rank: None, buffer_type, start: narrow(start), end: narrow(end) }
    }

    /// Refers to chunks of the caller's input.
    pub fn input(chunks: Range<usize>) -> Self {
        Self::new(BufferType::Input, chunks)
    }

    /// Refers to chunks of the caller's output.
    pub fn output(chunks: Range<usize>) -> Self {
        Self::new(BufferType::Output, chunks)
    }

    /// Refers to chunks of the scratch buffer that holds plain data.
    pub fn scratch(chunks: Range<usize>) -> Self {
        Self::new(BufferType::Scratch, chunks)
    }

    /// Refers to chunks of the scratch buffer that holds LL packets. A read waits until they have
    /// been stored, so they need no signal. Only the rank that owns them may read them.
    pub fn packets(chunks: Range<usize>) -> Self {
        Self::new(BufferType::Packets, chunks)
    }

    /// Refers to the same chunks on `rank`.
    pub fn on(self, rank: usize) -> Self {
        Self { rank: Some(narrow(rank)), ..self }
    }
}

/// Converts with saturation, so that a number that does not fit still exceeds every limit.
pub(super) fn narrow(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}
