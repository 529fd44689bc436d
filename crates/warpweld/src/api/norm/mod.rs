//! The builders of the norms on one GPU.
