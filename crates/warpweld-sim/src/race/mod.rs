//! The race check: a vector-clock detector for global memory, under PTX's memory model.
//!
//! The simulator's memory is sequentially consistent, so a missing fence changes no result here.
//! Instead each thread has a [clock](thread_clock::ThreadClock) of the accesses that happen before
//! it, and each byte has [records](record::Record) of its last write and of the reads since.
//! [`rules`] says which pairs of accesses are races, and [`log`] carries the races to the host.
//!
//! The check would rather miss a race than report a false one:
//! - Host memory, and memory that another process shares, are *untraced*: they are not checked,
//!   because their other users cannot be seen. A strong load there counts as reading every strong
//!   store made there.
//! - A copy engine's accesses are not checked either. A strong load from memory that a copy engine
//!   has written counts as one from untraced memory too.
//! - What any host thread has waited for, all host threads count as having waited for.
//! - A byte remembers only a few of one kernel's unordered readers, and nothing from before its
//!   last write.
//! - Strong accesses may be concurrent whatever their sizes.
//!
//! Warp instructions and mbarriers order no global memory. Shared memory has a simpler check of its
//! own, in `memory/shared.rs`.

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
