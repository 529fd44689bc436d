//! The builders of the MoE finalize.
