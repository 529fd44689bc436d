//! The error for a plan that is refused.

use std::fmt::Display;

/// The reason why a plan is refused. The message names the JSON path, or the rank, block and op.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kind of mistake for which a plan is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The file cannot be read.
    Unreadable,
    /// The file is not a plan in either format.
    Malformed,
    /// The plan exceeds one of the documented limits.
    TooLarge,
    /// An index is out of range, or counts that must match do not.
    Invalid,
    /// Some schedule never finishes.
    Deadlock,
    /// Two accesses to the same bytes are unordered, and at least one of them is a store.
    Race,
    /// The ops do not compute the collective, or they read memory that nothing has written.
    WrongResult,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Returns the kind of mistake.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
