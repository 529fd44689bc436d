//! The norms on one GPU: a matrix goes through the epilogue to the sink. Its batch may have gaps.

pub mod classes;
mod general;
mod packed;

pub use general::{cluster_rows, rows};
pub use packed::{Unquantized, any_packed, packed, packed_codes};
