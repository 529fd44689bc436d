//! The operations of a group whose ranks share memory.
//!
//! A builder checks its views and makes a [`call::Call`]. [`lamport`] runs that as one kernel, and
//! [`shots`] as a [`chain`] of kernels with barriers. [`heuristics`] sizes the grids.

mod algorithm;
pub(crate) mod args;
pub(crate) mod call;
pub(crate) mod chain;
pub(crate) mod gather;
pub(crate) mod heuristics;
mod kernels;
mod lamport;
mod offer;
pub(crate) mod places;
pub(crate) mod settings;
mod shots;
mod state;

pub use algorithm::{Algorithm, AlgorithmRule};
pub(crate) use settings::{Settings, WorkspaceLayout};
pub(crate) use state::Collectives;
