//! What a cell holds, in terms of the inputs.

use std::fmt::{self, Display};

use crate::program::Reduction;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Value {
    Unwritten,
    /// One chunk of the inputs of `ranks`, each taken once. A single input has no reduction.
    Inputs {
        chunk: u32,
        ranks: u64,
        reduction: Option<Reduction>,
    },
    /// What no collective gives. The event and offset that made it tell it from any other.
    Muddle {
        event: u32,
        offset: u32,
        flaw: Flaw,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flaw {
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
                    Flaw::Chunks
                } else if ranks & others != 0 {
                    Flaw::Repeat
                } else if [reduction, other_reduction].iter().flatten().any(|&used| used != by) {
                    Flaw::Reductions
                } else {
                    return Self::Inputs { chunk, ranks: ranks | others, reduction: Some(by) };
                }
            }
            (Self::Muddle { flaw, .. }, _) | (_, Self::Muddle { flaw, .. }) => flaw,
            _ => return Self::Unwritten,
        };
        Self::Muddle { event, offset, flaw }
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
            Self::Muddle { flaw, .. } => f.write_str(match flaw {
                Flaw::Repeat => "a reduction that takes one rank's input twice",
                Flaw::Chunks => "a reduction of different input chunks",
                Flaw::Reductions => "a mix of different reductions",
            }),
        }
    }
}

/// The ranks in a set that has one bit for each.
pub(super) fn ranks_in(set: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |rank| set >> rank & 1 == 1)
}
