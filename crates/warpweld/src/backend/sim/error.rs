//! Converts the simulator's errors.

use std::io;

use crate::error::Error;

pub(super) fn failure(cause: impl ToString) -> Error {
    Error::Simulator { report: cause.to_string() }
}

pub(super) fn allocation_failure(bytes: usize) -> impl Fn(io::Error) -> Error {
    move |error| failure(format!("cannot allocate {bytes} bytes: {error}"))
}
