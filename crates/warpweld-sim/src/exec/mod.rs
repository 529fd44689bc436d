//! Running grids: their clusters and threads, and the scheduler that interleaves them.

pub(crate) mod cluster;
pub(crate) mod current;
pub(crate) mod grid;
pub(crate) mod scheduler;
