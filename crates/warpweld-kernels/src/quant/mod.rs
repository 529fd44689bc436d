//! Quantizers, as sinks: the same code serves every kernel that ends in one.

mod fp8;

pub use fp8::{Fp8, Scaling};
