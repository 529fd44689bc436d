//! What the ranks of a group share, and how they come to share it. Nothing here launches a kernel.

pub(crate) mod agree;
mod allocate;
pub(crate) mod bootstrap;
pub(crate) mod buffer;
pub(crate) mod communicator;
mod descriptors;
pub(crate) mod farewell;
pub(crate) mod islands;
mod multicast;
mod offer;
pub(crate) mod options;
pub(crate) mod regions;
mod replica;
pub(crate) mod roster;
pub(crate) mod signature;
pub(crate) mod stale;
pub(crate) mod status;
pub(crate) mod summary;
pub(crate) mod symmetric;
pub(crate) mod teardown;
pub(crate) mod workspace;

pub(crate) use communicator::Communicator;
