//! The algorithms with no barrier, in which data is its own flag.
//!
//! An empty cell holds a pattern that nothing sent is allowed to have, and the thread that reads a
//! cell empties it again. Calls alternate between two slots.

mod handshake;
mod one_shot;
mod slot;
mod two_shot;

pub use one_shot::one_shot;
pub use slot::{ANY_WORLD, EMPTY_WORD, area_bytes};
pub use two_shot::{Phases, two_shot};

use bytemuck::{Pod, Zeroable};

use super::DeviceComm;
use crate::batch::Divisor;
use crate::matrix::Matrix;
use crate::quant::Padding;
use crate::row::RowParams;

/// The only argument of every Lamport kernel. What the fastest do not use comes last, where it
/// costs them no cache miss.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LamportParams {
    /// The group.
    pub link: DeviceComm,
    /// This rank's addend.
    pub input: Matrix,
    /// The workspace offsets of the two slots.
    pub slots: [u64; 2],
    /// Stands for the call, and must be the same on all ranks. Only its low 32 bits count.
    pub signature: u64,
    /// What becomes of the sum.
    pub rows: RowParams,
    /// The scales to zero.
    pub padding: Padding,
    /// Where in a slot the two-shot's sums start.
    pub sums: u64,
    /// The number of ranks.
    pub world: Divisor,
    /// What this launch does of the two-shot.
    pub phases: Phases,
}
