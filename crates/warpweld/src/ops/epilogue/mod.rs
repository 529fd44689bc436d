//! The residual, the norm and the unquantized output that every fused operation has.

pub(crate) mod args;
