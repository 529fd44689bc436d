//! Bindings to the driver's calls, which are looked up at run time and return plain integers.
//!
//! `cust` only loads modules. It needs a link to the driver, its bindings are those of CUDA 11.4, and its
//! result is a closed enum, so a newer error code would be undefined behaviour.

mod functions;
#[cfg(feature = "internals")]
pub mod header;
mod types;

pub(super) use functions::*;
pub(super) use types::*;
