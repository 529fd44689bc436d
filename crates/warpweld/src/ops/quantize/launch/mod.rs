//! Checks the arguments of each operation, and enqueues its kernels.

mod dequantize;
pub(crate) mod move_scales;
mod quantize;
pub(crate) mod sequence;
