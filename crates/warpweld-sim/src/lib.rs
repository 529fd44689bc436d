//! Runs GPU kernels on a CPU, one coroutine per GPU thread.
//!
//! A [`Machine`] holds any number of small [`Gpu`]s that reach each other's memory. Work is queued
//! on [`Stream`]s and interleaved by a seeded scheduler. Every access is checked, for bounds and
//! [for races](Config::checks_races), and the first [`Fault`] stops the machine. Instruction models
//! call into [`thread`]; no kernel is known here.
//!
//! This crate has no stable interface. Use `warpweld::Simulator`.

mod access;
mod cluster;
mod engine;
mod fault;
mod grid;
mod hazards;
mod launch;
mod machine;
mod memory;
mod numbered;
mod onchip;
mod races;
mod ready;
mod scheduler;
mod stack;
mod stream;
mod tamper;
pub mod thread;
mod trips;
mod worker;

pub use access::{Access, Fence, Kind, Order, Scope, Semantics};
pub use fault::Fault;
pub use launch::{Config, Launch, Traffic};
pub use machine::{Gpu, Machine};
pub use memory::{Allocation, ShareHandle};
pub use onchip::{CELL_BYTES, Cells, Groups, Proxy, Write};
pub use stream::{Event, Stream};
pub use tamper::{FaultInjector, Origin, Step};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock here guards an invariant that a panic could leave half made.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
