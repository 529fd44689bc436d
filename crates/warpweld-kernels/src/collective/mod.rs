//! Operations across the ranks of a group. `docs/collectives.md` argues why each protocol is right.

mod barrier;
mod link;
mod one_shot;
mod two_shot;
pub mod workspace;

pub use link::{Link, NEAR_PEERS};
pub use one_shot::{ANY_WORLD, EMPTY_WORD, one_shot};
pub use two_shot::{Shards, two_shot};

use bytemuck::{Pod, Zeroable};

use crate::matrix::Matrix;
use crate::quant::{Code, Quantized};
use crate::row::Rows;

/// The only argument of every all-reduce kernel.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AllReduceParams {
    /// The group.
    pub link: Link,
    /// This rank's addend.
    pub input: Matrix,
    /// The workspace offsets of the algorithm's two areas: the one-shot's slots, or the two-shot's
    /// addends and sums.
    pub areas: [u64; 2],
    /// Which rank sums what, in the two-shot.
    pub shards: Shards,
    /// What becomes of the sum. Its unused end comes last, where it costs no cache miss.
    pub rows: Rows,
}

impl AllReduceParams {
    /// [`Self::rows`], with the formats and options that no all-reduce has compiled out.
    #[inline(always)]
    fn pinned_rows(&self) -> Rows {
        let Quantized { codes, scale, scaling, .. } = self.rows.quantized;
        let quantized = Quantized { codes, scale, scaling, code: Code::E4M3, ..Zeroable::zeroed() };
        Rows { quantized, ..self.rows }
    }
}
