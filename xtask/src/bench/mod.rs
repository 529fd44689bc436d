//! `cargo xtask bench`: runs the program in xtask/bench, and draws or compares its results.

mod compare;
pub mod peers;
mod plots;
mod task;

pub use task::{Options, run};
