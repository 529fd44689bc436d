//! The executor of MSCCL++ execution plans.
//!
//! Making an [`Executor`] lays out its [`workspace`] and [compiles](compile) each plan to
//! [`bytecode`]. A call then goes from [`args`] through [`check`], [`staging`] and [`heuristics`] to
//! [`launch`](mod@launch). A [`proxy`] thread serves the port channels.

mod access_map;
pub(crate) mod args;
mod bytecode;
mod check;
mod chrome_trace;
mod compile;
mod copy_stream;
mod error_flag;
mod fences;
mod heuristics;
mod launch;
mod net_proxy;
mod operators;
mod options;
mod plan;
mod proxy;
mod setup;
mod staging;
mod steps;
mod timeline;
mod workspace;

#[cfg(feature = "internals")]
pub(crate) use heuristics::of_copy;
pub(crate) use launch::launch;
pub use options::{ExecutorOptions, Packet};
pub use plan::Plan;
pub use setup::Executor;
