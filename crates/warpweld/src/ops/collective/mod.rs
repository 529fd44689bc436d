//! The operations of a group whose ranks share memory.
//!
//! A builder checks its views and makes a [`call::Call`]. [`lamport`] runs that as one kernel, and
//! [`shots`] as a [`chain`] of kernels with barriers. [`heuristics`] sizes the grids.

mod algorithm;
mod all_reduce;
pub(crate) mod args;
mod call;
mod chain;
mod deferred;
mod gather;
mod heuristics;
mod kernels;
mod lamport;
mod offer;
mod places;
mod residual;
mod self_test;
mod settings;
mod shards;
mod shots;
mod state;
mod status;

pub use algorithm::{Accumulation, Algorithm, AlgorithmRule};
pub use all_reduce::AllReduce;
pub(crate) use chain::{Operation, digest};
pub use deferred::Deferred;
pub use residual::ShardedResidual;
pub(crate) use residual::StaleResiduals;
pub(crate) use settings::{Settings, Summary};
pub use shards::CollectiveCall;
pub(crate) use state::{Collectives, Region, Workspaces};
pub(crate) use status::failed_handshake;
