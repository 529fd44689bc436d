//! The operations of a simulated GPU thread. The instruction models of `warpweld-simt` are written
//! with them.
//!
//! # Panics
//! Every function here panics when it is called from outside a simulated kernel.

mod global;
mod multicast;
mod position;
mod report;
mod scalar;
mod shared;
mod sync;

pub use global::{fence, load, load_words, store, store_words, update};
pub use multicast::{multicast_reduce, multicast_store};
pub use position::{Position, clock, position};
pub use report::{fault, race, stop_race_check};
pub use shared::{mbarrier, shared, shared_lines};
pub use sync::{
    block_barrier, cluster_arrive, cluster_wait, poll, release_dependents, wait_for_predecessor,
    warp_exchange,
};
