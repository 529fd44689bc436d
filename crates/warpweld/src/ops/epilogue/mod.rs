//! The residual, the norms, the steps around them and the unquantized output that every fused operation has.

pub(crate) mod args;
mod check;
mod norm;
