//! The arguments of the convolution and the gated norm.
