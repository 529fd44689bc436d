//! The host's handles, which stand in for those of the CUDA driver API.

pub(crate) mod allocation;
mod copy;
pub(crate) mod gpu;
pub(crate) mod machine;
pub(crate) mod stream;
