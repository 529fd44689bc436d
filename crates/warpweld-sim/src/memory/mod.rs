//! Global memory and shared memory.

pub(crate) mod global;
mod hazards;
pub(crate) mod shared;
