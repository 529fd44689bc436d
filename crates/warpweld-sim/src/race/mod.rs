//! Checks accesses to device memory against PTX's memory model.
//!
//! The simulator's memory is sequentially consistent, so a missing fence changes no result here.
//! Instead each thread has a [`ThreadClock`](thread_clock::ThreadClock) that says what it is ordered after, and each byte has
//! [records](record::Record) of its last write and the reads since. [`rules`] says which pairs are races.
//!
//! It would rather miss a race than invent one:
//! - Memory that another process shares, and host memory, are not checked, because their other
//!   users cannot be seen. A strong load there counts as reading every strong store made there.
//! - Nor are a copy engine's accesses. A strong load from memory that it has written to counts the same.
//! - What any host thread has waited for, all have.
//! - A byte remembers only a few of one kernel's unordered readers, and nothing from before its
//!   last write.
//! - Strong accesses may race with each other whatever their sizes.
//!
//! Warp instructions and mbarriers order no device memory, and shared memory is not checked.

pub(crate) mod barrier;
pub(crate) mod boundaries;
pub(crate) mod checker;
pub(crate) mod clock;
pub(crate) mod host;
mod host_copy;
pub(crate) mod kernel;
pub(crate) mod log;
mod progress;
mod record;
mod report;
mod rules;
mod shadow;
pub(crate) mod thread_clock;
