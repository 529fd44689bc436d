//! The convolution and the gated norm.

pub(crate) mod args;
mod conv;
mod gated_norm;
pub(crate) mod kernels;
