//! The arguments of the norms on one GPU.
