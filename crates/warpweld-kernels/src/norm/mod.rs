//! The norms on one GPU: a matrix goes through the epilogue to the sink. Its batch may have gaps.

mod general;

pub use general::{cluster_rows, rows};
