//! Why a plan is refused.

use std::fmt::Display;

/// Why a plan is refused. It names the JSON path, or the rank, block and op.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What sort of mistake an [`Error`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file cannot be read.
    Unreadable,
    /// The file is not a plan in either format.
    Malformed,
    /// The plan is past one of the stated limits.
    TooLarge,
    /// Something is out of range, or counts that must match do not.
    Invalid,
    /// Some schedule never finishes.
    Deadlock,
    /// Two accesses to the same bytes, one of them a store, have no order.
    Race,
    /// The ops do not compute the collective, or read what nothing wrote.
    WrongResult,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What sort of mistake this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
