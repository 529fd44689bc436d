//! The operations of a group whose ranks share memory.
//!
//! A builder checks its views and makes a [`call::Call`]. [`lamport`] runs that as one kernel, and
//! [`shots`] as a [`chain`] of kernels with barriers. [`plan`] sizes the grids.

mod algorithm;
mod all_reduce;
mod call;
mod chain;
mod deferred;
mod gather;
mod kernels;
mod lamport;
mod offer;
mod places;
mod plan;
mod self_test;
mod settings;
mod shards;
mod shots;
mod state;

pub use algorithm::{Accumulation, Algorithm, AlgorithmRule};
pub use all_reduce::AllReduce;
pub use deferred::Deferred;
pub(crate) use settings::{Settings, Summary};
pub use shards::{CollectiveCall, ShardedResidual};
pub(crate) use state::{Collectives, Region, Workspaces};
