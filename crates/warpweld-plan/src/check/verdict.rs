//! What the checker returns for a plan that passes.

use std::fmt::{self, Display};

use crate::error::Error;
use crate::program::Program;

/// A plan that [`check`](crate::check()) has passed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Checked {
    pub(super) program: Program,
    pub(super) added: Additions,
    pub(super) limit: Option<SizeLimit>,
}

impl Checked {
    /// Returns the plan with everything that the checker added. Every index and chunk range in it
    /// is in bounds, every rank has a block, and an out-of-place plan never stores to an input.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Returns the synchronisation that the checker added.
    pub fn added(&self) -> Additions {
        self.added
    }

    /// Returns the reason why the program takes smaller messages than the plan asked for, if it
    /// does.
    pub fn limit(&self) -> Option<&SizeLimit> {
        self.limit.as_ref()
    }
}

/// The largest message for which a plan was proved, in a plan whose correctness depends on how many
/// rounds its pipelines take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SizeLimit {
    pub(super) bytes: u64,
    /// The fault that occurs just above that size, or `None` if the checker reached its limit on
    /// work.
    pub(super) fault: Option<Error>,
}

impl Display for SizeLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "messages over {} bytes are refused: ", self.bytes)?;
        match &self.fault {
            Some(fault) => fault.fmt(f),
            None => {
                f.write_str("its pipelines had to be checked size by size, and that has a limit")
            }
        }
    }
}

/// The synchronisation that the checker added to a plan to make it safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Additions {
    /// Some blocks first wait until a peer has begun the call.
    pub opening: bool,
    /// Before they finish, some ranks wait until a peer has stopped using their buffers.
    pub closing: bool,
    /// Some blocks end by flushing a port channel.
    pub flush: bool,
    /// Ops that store both plain data and packets do so in two steps, the packets last.
    pub split: bool,
}

impl Additions {
    /// Returns whether the plan runs exactly as it was written.
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl Display for Additions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let all = [
            (self.opening, "opening handshake"),
            (self.closing, "closing handshake"),
            (self.flush, "flush"),
            (self.split, "order between plain and packet stores"),
            (self.is_empty(), "nothing"),
        ];
        let names: Vec<_> = all.iter().filter(|(is_added, _)| *is_added).map(|x| x.1).collect();
        f.pad(&names.join(", "))
    }
}
