//! The kernels of the convolution and the gated norm.

pub mod conv;
pub mod gated_norm;
