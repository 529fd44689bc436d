//! Writes plans in Rust.

mod block;
mod builder;
mod built_in;
mod chunks;

pub use block::Block;
pub use builder::Builder;
pub use chunks::Chunks;
