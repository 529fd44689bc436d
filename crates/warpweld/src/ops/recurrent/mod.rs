//! Sequences and state pools, which every recurrent layer has.

pub(crate) mod args;
