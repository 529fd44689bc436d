//! Runs GPU kernels on a CPU, one coroutine per GPU thread.
//!
//! A [`Machine`] holds any number of small [`Gpu`]s that reach each other's memory. Work is queued
//! on [`Stream`]s and interleaved by a seeded scheduler. Every access is checked, and the first
//! [`Fault`] stops the machine. Instruction models call into [`thread`]; no kernel is known here.

mod access;
mod cluster;
mod fault;
mod launch;
mod machine;
mod memory;
mod scheduler;
mod stack;
pub mod thread;
mod trips;
mod worker;

pub use access::{Access, Fence, Kind, Order, Scope, Semantics};
pub use fault::Fault;
pub use launch::{Config, Launch, Traffic};
pub use machine::{Gpu, Machine, Stream, Timestamp};
pub use memory::{Allocation, ShareHandle};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards an invariant that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
