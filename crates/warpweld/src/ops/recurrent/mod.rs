//! What the host side of every recurrent layer needs: sequences, state pools, the errors that kernels
//! find in their tables, and the checks of per-head tensors.

pub(crate) mod args;
pub(crate) mod chunked;
pub(crate) mod errors;
pub(crate) mod fields;
pub(crate) mod prefetch;
pub(crate) mod ring;
mod scales;
mod sequences;
mod states;
pub(crate) mod tensors;
