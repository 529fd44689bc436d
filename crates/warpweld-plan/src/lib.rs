//! MSCCL++ execution plans, with no device: both file formats, one internal form, and the checker.

mod check;
mod error;
pub mod limits;
mod load;
pub mod program;

pub use check::{Additions, Checked, check};
pub use error::{Error, ErrorKind};
pub use load::load;
