//! Where a subcommand runs: its devices, its ranks, and its tensors in device memory.

pub mod epilogue;
pub mod experts;
pub mod options;
pub mod quantized;
pub mod quantizer;
pub mod ranks;
pub mod route;
pub mod tensor;
