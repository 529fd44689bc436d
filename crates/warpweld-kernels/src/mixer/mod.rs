//! The kernels of the convolution and the gated norm.
