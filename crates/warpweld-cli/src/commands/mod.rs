//! The subcommands. Each reads its files, opens its devices and calls the library.

pub mod all_reduce;
pub mod bench;
pub mod dequantize;
pub mod info;
pub mod plan;
pub mod quantize;
pub mod ssd;
