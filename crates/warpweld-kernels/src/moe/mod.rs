//! The MoE finalize, which sums the outputs of each token's experts.
//!
//! It is a [producer](crate::fused::Producer). The kernels here run it on one GPU, and the
//! [Lamport kernels](crate::collective::lamport) run it as the input of an all-reduce.

mod experts;
mod kernel;
mod producer;
mod table;

pub use experts::Experts;
pub use kernel::{FinalizeParams, finalize, plain_finalize};
pub(crate) use producer::Finalize;
pub use table::{Entries, Table};
