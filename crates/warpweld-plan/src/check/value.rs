//! The symbolic value of a segment, in terms of the ranks' inputs.

use std::fmt::{self, Display};

use crate::program::Reduction;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    Unwritten,
    /// The reduction of one input chunk over `ranks`, each of which is taken once. A single input
    /// has no reduction.
    Inputs {
        chunk: u32,
        ranks: u64,
        reduction: Option<Reduction>,
    },
    /// A value that no collective produces. The event and the offset that made it distinguish it
    /// from other such values.
    Invalid {
        event: u32,
        offset: u32,
        flaw: ReductionError,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReductionError {
    Repeat,
    Chunks,
    Reductions,
}

impl Value {
    pub fn input(rank: u32, chunk: u32) -> Self {
        Self::Inputs { chunk, ranks: 1 << rank, reduction: None }
    }

    pub fn combine(self, other: Self, by: Reduction, event: u32, offset: u32) -> Self {
        let flaw = match (self, other) {
            (
                Self::Inputs { chunk, ranks, reduction },
                Self::Inputs { chunk: other_chunk, ranks: others, reduction: other_reduction },
            ) => {
                if chunk != other_chunk {
                    ReductionError::Chunks
                } else if ranks & others != 0 {
                    ReductionError::Repeat
                } else if [reduction, other_reduction].iter().flatten().any(|&used| used != by) {
                    ReductionError::Reductions
                } else {
                    return Self::Inputs { chunk, ranks: ranks | others, reduction: Some(by) };
                }
            }
            (Self::Invalid { flaw, .. }, _) | (_, Self::Invalid { flaw, .. }) => flaw,
            _ => return Self::Unwritten,
        };
        Self::Invalid { event, offset, flaw }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Unwritten => f.write_str("nothing"),
            Self::Inputs { chunk, ranks, reduction: None } => {
                write!(f, "chunk {chunk} of rank {}'s input", ranks.trailing_zeros())
            }
            Self::Inputs { chunk, ranks, reduction: Some(reduction) } => {
                let name = ["sum", "min", "max"][reduction as usize];
                let ranks: Vec<_> = ranks_in(ranks).collect();
                write!(f, "the {name} of input chunk {chunk} over ranks {ranks:?}")
            }
            Self::Invalid { flaw, .. } => f.write_str(match flaw {
                ReductionError::Repeat => "a reduction that takes one rank's input twice",
                ReductionError::Chunks => "a reduction of different input chunks",
                ReductionError::Reductions => "a mix of different reductions",
            }),
        }
    }
}

/// Iterates over the ranks in a bit set.
pub(super) fn ranks_in(set: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |rank| set >> rank & 1 == 1)
}
