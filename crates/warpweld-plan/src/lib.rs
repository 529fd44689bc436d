//! MSCCL++ execution plans, with no device: both file formats, one internal form, and the checker.
//!
//! [`load`] reads a file and a [`Builder`] writes a plan in Rust. Either gives a
//! [`Program`](program::Program), and only one that [`check`] has passed may run.
//!
//! Only what `warpweld::plan` exports of this crate is a stable interface.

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
