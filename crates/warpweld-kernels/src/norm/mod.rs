//! The kernels of the norms on one GPU.
