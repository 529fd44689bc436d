//! Operations across the ranks of a group. `docs/protocols.md` argues why each is right.
//!
//! The [`lamport`] kernels each do a whole call. The other algorithms are chains of three kernels,
//! [`copy`], [`sum`] and [`sum_rows`], any of which may have a barrier at either end.

mod addends;
mod barrier;
mod copies;
mod copy;
pub(crate) mod header;
pub mod lamport;
mod link;
mod outputs;
mod parts;
mod sum;
pub mod workspace;

pub use addends::{Addends, Reduction};
pub use barrier::{Barriers, Opening};
pub use copies::{Copies, LIST_BYTES};
pub use copy::{CHUNK, CopyParams, LineMove, ScaleMove, Side, copy};
pub use header::{CountParams, Header, OUT_OF_STEP, REFUSAL, WITHDRAWN, add_to_count, flag_offset};
pub use link::{Link, NEAR_PEERS};
pub use outputs::{Output, Outputs};
pub use parts::{Order, Parts};
pub use sum::{SumParams, SumRowsParams, sum, sum_rows};

use warpweld_simt::global::DevPtr;

use crate::quant::Quantized;
use crate::row::Rows;

/// The rows, with the options that no collective has compiled out.
#[cfg_attr(gpu, inline(always))]
fn without_limits(rows: &Rows) -> Rows {
    let quantized = Quantized { clamp: DevPtr::NULL, sums: DevPtr::NULL, ..rows.quantized };
    Rows { quantized, ..*rows }
}
