//! The host side of Mamba-2: the scan and the decode step, the chunk scan alone, the convolution and the
//! gated norm.
//!
//! `args` has a struct for each operation, and the operation's own file checks and launches that struct.

pub(crate) mod args;
mod chunk_scan;
mod conv;
mod gated_norm;
pub(crate) mod heuristics;
mod kernels;
mod prepare;
mod scan;
mod sizes;
