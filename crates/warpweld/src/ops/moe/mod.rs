//! The MoE finalize.

pub(crate) mod args;
