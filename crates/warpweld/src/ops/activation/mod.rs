//! The activations, alone or fused with a quantizer.
//!
//! A call starts as the struct in `args`. `launch` checks it, has `inputs` find its operands in memory,
//! and asks `heuristics` for a kernel and a grid.

pub(crate) mod args;
mod heuristics;
mod inputs;
pub(crate) mod kind;
mod launch;
pub(crate) mod prepare;
