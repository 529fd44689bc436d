//! The builders of a group's collectives.

pub use crate::ops::collective::{
    Accumulation, Algorithm, AlgorithmRule, AllReduce, CollectiveCall, Deferred, ShardedResidual,
};
