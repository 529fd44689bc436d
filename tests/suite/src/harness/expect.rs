//! Checks of error messages and other text.

use std::fmt::Display;

use anyhow::{Result, bail, ensure};

/// Succeeds if `outcome` is an error whose message has all of `words`.
pub fn refused<T>(outcome: Result<T, impl Display>, words: &[&str]) -> Result<()> {
    let Err(error) = outcome else { bail!("no error, where one should say {words:?}") };
    mentions(&error.to_string(), words)
}

/// Succeeds if `text` has all of `words`.
pub fn mentions(text: &str, words: &[&str]) -> Result<()> {
    ensure!(words.iter().all(|word| text.contains(word)), "{words:?} is not in: {text}");
    Ok(())
}
