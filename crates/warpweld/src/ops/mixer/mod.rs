//! The convolution and the gated norm.

pub(crate) mod args;
