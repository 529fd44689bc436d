//! The arguments of the MoE finalize.
