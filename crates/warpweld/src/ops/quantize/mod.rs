//! Quantizing and dequantizing on one GPU, and moving scales between layouts.
//!
//! A call starts as a struct of `args`. Its function in `launch` checks the struct, asks `heuristics`
//! for a kernel and a grid, and enqueues the kernel.

pub(crate) mod args;
mod check;
mod codes;
pub(crate) mod format;
mod global_scale;
pub(crate) mod heuristics;
pub(crate) mod launch;
pub(crate) mod layout;
pub(crate) mod prepare;
pub(crate) mod quantized;
pub(crate) mod row_counts;
mod shape;
