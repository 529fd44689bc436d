//! What the checker returns for a plan that passes.

use std::fmt::{self, Display};

use crate::error::Error;
use crate::program::Program;

/// A plan that [`check`] has passed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Checked {
    pub(super) program: Program,
    pub(super) added: Additions,
    pub(super) limit: Option<SizeLimit>,
}

impl Checked {
    /// The plan with all that was added. Every index and run in it is in range, every rank has a
    /// block, and a plan that is not in place never stores to an input.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// What the plan lacked.
    pub fn added(&self) -> Additions {
        self.added
    }

    /// Why the program's sizes end before those that the plan gave, if they do.
    pub fn limit(&self) -> Option<&SizeLimit> {
        self.limit.as_ref()
    }
}

/// Where the proof of a plan ends, because it depends on how many rounds the pipelines take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SizeLimit {
    pub(super) bytes: u64,
    /// What goes wrong just above. Without one, the checker ran out of work.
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

/// What the checker added to a plan to make it safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Additions {
    /// Some blocks first wait until a peer has begun the call.
    pub opening: bool,
    /// Some ranks wait, before they finish, until a peer has done with their buffers.
    pub closing: bool,
    /// Some blocks end by flushing a port channel.
    pub flush: bool,
    /// Ops that store both plain data and packets do so in two steps, the packets last.
    pub split: bool,
}

impl Additions {
    /// Whether the plan runs as it was written.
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
