//! The reasons why a PTX folder cannot be used.

use std::io;
use std::path::{Path, PathBuf};

/// Why a PTX folder cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or a folder cannot be read or written.
    #[error("{}: {cause}", path.display())]
    Io {
        /// The file or the folder.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
    /// The manifest has a line that `cargo xtask ptx` would not write.
    #[error("the PTX manifest has a malformed line: `{0}`")]
    Malformed(String),
    /// The named source has changed since the PTX was compiled.
    #[error("the PTX is stale: it was compiled from another version of {0}")]
    Stale(&'static str),
    /// The named archive is not the one that the manifest was written for.
    #[error("the PTX archive {0} does not match its hash in the manifest")]
    Damaged(String),
}

impl Error {
    /// Returns a function that adds `path` to a system error.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
