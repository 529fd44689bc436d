//! The MoE finalize: alone, and what the all-reduce needs of it.

pub(crate) mod args;
mod bad_index;
pub(crate) mod check;
pub(crate) mod kernels;
mod launch;
