//! The crate's error type.

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. `?` also converts it to candle's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// warpweld refused the call, or a kernel failed.
    #[error(transparent)]
    Warpweld(#[from] warpweld::Error),
    /// candle failed, for example to allocate a result.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// An argument cannot be handed to warpweld.
    #[error("`{argument}` {problem}")]
    #[non_exhaustive]
    Argument {
        /// The argument's name.
        argument: &'static str,
        /// What is wrong with it, and the remedy.
        problem: String,
    },
}

impl Error {
    pub(crate) fn argument(argument: &'static str, problem: impl Into<String>) -> Self {
        Self::Argument { argument, problem: problem.into() }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::wrap(other),
        }
    }
}
