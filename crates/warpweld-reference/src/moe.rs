//! The moe.
