//! Runs execution plans.

mod alarm;
pub(crate) mod args;
mod call;
mod checked;
mod compile;
mod element;
mod executor;
mod fences;
mod grid;
mod layout;
mod operands;
mod options;
mod pages;
mod proxy;
mod relay;
mod survey;
mod trace;

pub use call::Packet;
pub(crate) use call::{Buffers, Call};
pub use checked::Plan;
pub use element::Reducible;
pub use executor::Executor;
#[cfg(feature = "internals")]
pub(crate) use grid::of_copy;
pub use options::ExecutorOptions;
use warpweld_plan::{Additions, Builder, Collective, ErrorKind as Flaw, SizeLimit};
