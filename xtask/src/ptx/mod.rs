//! `cargo xtask ptx`: compiles the device crates, and keeps the PTX that programs embed.

mod compare;
mod device_crate;
mod folder;
mod ptxas;
mod task;

pub use device_crate::{PtxChoice, lint};
pub use task::{Options, run};
