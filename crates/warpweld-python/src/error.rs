//! The package's exception, and how the library's errors become one.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pyo3::create_exception!(warpweld, Error, PyRuntimeError, "Why a call was refused, or failed.");

/// Rust's names in the library's messages, and what Python calls the same things.
const NAMES: [(&str, &str); 5] = [
    ("`output`", "`out`"),
    ("`y`", "`out`"),
    ("`Device::", "`warpweld."),
    ("`Group::", "`Group."),
    ("drop the group", "close the group"),
];

/// The exception for an error of the library.
#[cold]
pub(crate) fn raise(error: warpweld::Error) -> PyErr {
    let rename = |message: String, &(rust, python)| message.replace::<&str>(rust, python);
    Error::new_err(NAMES.iter().fold(error.to_string(), rename))
}

/// The exception for an argument that the binding itself refuses.
#[cold]
pub(crate) fn refuse(argument: &str, problem: impl Display) -> PyErr {
    Error::new_err(format!("`{argument}` {problem}"))
}

/// Turns a panic into an [`Error`]. PyO3's own exception for one would pass `except Exception`.
pub(crate) fn catching_panics<T>(run: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref().copied()).unwrap_or("no message");
        Err(Error::new_err(format!("warpweld has a bug, and panicked: {text}")))
    })
}
