//! The operations of a group whose ranks share memory.

mod all_reduce;
mod check;
mod kernels;
mod plan;
mod settings;
mod state;

pub use all_reduce::{Algorithm, AllReduce};
pub(crate) use settings::{Settings, Summary};
pub(crate) use state::{Collectives, Region, Workspaces};
