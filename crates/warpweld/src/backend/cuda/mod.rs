//! The backend that drives a GPU through the CUDA driver.

mod context;
mod driver;
#[cfg(feature = "internals")]
pub(crate) mod foreign;
mod gpu;
mod ipc;
mod memory;
mod multicast;
mod open;
mod share;
mod vmm;

pub(crate) use open::{borrow, count, open};
