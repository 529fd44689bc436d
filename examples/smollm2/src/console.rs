//! Prints without panicking when the reader has gone.

use std::io::Write;

use anyhow::{Context, Result};

/// Prints a line of the result to standard output.
pub fn say(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

/// Prints a line to standard error in one write, so that the lines of several processes do not mix.
pub fn note(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
