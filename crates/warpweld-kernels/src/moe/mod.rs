//! The kernels of the MoE finalize.
