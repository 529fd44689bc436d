//! The builders of a group's collectives.

mod all_reduce;
mod prepare;
mod residual;
mod shards;

pub use all_reduce::AllReduce;
pub use residual::ShardedResidual;
pub use shards::CollectiveCall;

pub use crate::comm::options::Accumulation;
pub use crate::ops::collective::{Algorithm, AlgorithmRule, Deferred};
