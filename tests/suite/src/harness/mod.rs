//! Declares and runs the suite's tests, and gives them devices, ranks and checked memory.

mod expect;
pub mod files;
pub mod image;
mod kernels;
mod machine;
mod missing;
pub mod mpi;
pub mod process;
mod rank;
pub mod runner;
mod test;

pub use expect::{mentions, refused};
pub use kernels::load;
pub use machine::Machine;
pub use missing::{Missing, shared};
pub use rank::Rank;
pub use test::Test;
