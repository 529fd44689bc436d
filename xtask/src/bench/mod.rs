//! `cargo xtask bench`: runs the programs in xtask/bench, and draws or compares their results.

mod compare;
pub mod peers;
mod plots;
mod python;
mod task;

pub use task::{Options, run};
