//! The builders of the convolution and the gated norm.
