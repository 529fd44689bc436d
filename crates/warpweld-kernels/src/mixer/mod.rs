//! The kernels on either side of a recurrent layer's scan: the causal convolution and the gated norm.

pub mod conv;
pub mod floats;
pub mod gated_norm;
