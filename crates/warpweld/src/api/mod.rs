//! The typed builders. Each fills the argument struct of an operation, and launches that.

pub mod collective;
pub mod custom;
mod epilogue;
pub mod mamba2;
pub mod plan;
pub mod quantize;
pub mod untyped;
