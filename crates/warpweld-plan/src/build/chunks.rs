//! How a built plan names memory.

use std::ops::Range;

use crate::program::Area;

/// Neighbouring chunks of one buffer. They are on the rank that runs the op, unless [`on`](Self::on)
/// names another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Chunks {
    pub(super) rank: Option<u32>,
    pub(super) area: Area,
    pub(super) start: u32,
    pub(super) end: u32,
}

impl Chunks {
    fn new(area: Area, Range { start, end }: Range<usize>) -> Self {
        Self { rank: None, area, start: narrow(start), end: narrow(end) }
    }

    /// Of the caller's input.
    pub fn input(chunks: Range<usize>) -> Self {
        Self::new(Area::Input, chunks)
    }

    /// Of the caller's output.
    pub fn output(chunks: Range<usize>) -> Self {
        Self::new(Area::Output, chunks)
    }

    /// Of scratch that holds plain data.
    pub fn scratch(chunks: Range<usize>) -> Self {
        Self::new(Area::Scratch, chunks)
    }

    /// Of scratch that holds packets. Reading them waits until they are stored, so they need no
    /// signal. Only their own rank may read them.
    pub fn packets(chunks: Range<usize>) -> Self {
        Self::new(Area::Packets, chunks)
    }

    /// The same chunks on `rank`.
    pub fn on(self, rank: usize) -> Self {
        Self { rank: Some(narrow(rank)), ..self }
    }
}

/// A number that does not fit is past every limit, and stays so.
pub(super) fn narrow(number: usize) -> u32 {
    u32::try_from(number).unwrap_or(u32::MAX)
}
