//! The lines that the command prints.

use std::io::Write;

use super::destination::is_stdout_taken;

/// Prints a line, to standard error if a result goes to standard output. Unlike `println!`, this does
/// not panic if the pipe is closed.
pub fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    if is_stdout_taken() {
        return Ok(writeln!(std::io::stderr(), "{line}")?);
    }
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
