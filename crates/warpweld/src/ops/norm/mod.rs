//! The norms on one GPU.

pub(crate) mod args;
