//! The activations.

pub(crate) mod args;
