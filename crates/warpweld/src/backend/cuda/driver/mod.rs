//! Bindings to the driver calls that `cust` lacks or cannot make safely.
//!
//! `cust`'s bindings are those of CUDA 11.4, and its result is a closed enum, so a newer error code
//! would be undefined behaviour. The functions here are looked up at run time, and return plain integers.

mod functions;
#[cfg(feature = "internals")]
pub mod header;
mod types;

pub(super) use functions::*;
pub(super) use types::*;
