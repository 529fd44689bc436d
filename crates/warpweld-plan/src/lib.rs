//! Loads, builds and checks MSCCL++ execution plans. This crate needs no device.
//!
//! [`load()`] reads a JSON file, and a [`Builder`] writes a plan in Rust. Both produce a
//! [`Program`](program::Program), which may run only after it has passed [`check()`].
//!
//! Only the items that `warpweld::plan` re-exports are a stable interface.

mod build;
mod check;
mod digest;
mod error;
pub mod limits;
mod load;
pub mod program;

pub use build::{Block, Builder, Chunks};
pub use check::{Additions, Checked, SizeLimit, check};
pub use digest::digest;
pub use error::{Error, ErrorKind};
pub use load::load;
pub use program::{Collective, Reduction};
