//! Stream ordering: makes a stream wait for the other streams that still use its operands.
//!
//! `timeline.rs` numbers the work of each stream, and `usage.rs` remembers which of that work used
//! each buffer. A launch consults both, and waits for an event only where two uses would race.

mod timeline;
mod usage;

pub(crate) use timeline::{RecordedEvent, Timeline};
pub(crate) use usage::{GraphUses, Owner, Tracker, with_split_buffers_locked};
