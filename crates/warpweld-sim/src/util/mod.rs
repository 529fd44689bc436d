//! Helpers that know nothing of GPUs.

pub(crate) mod lock;
pub(crate) mod map;
pub(crate) mod ready_queue;
pub(crate) mod stack;
