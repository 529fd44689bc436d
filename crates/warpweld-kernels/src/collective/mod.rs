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
pub use barrier::{Barriers, EntryBarrier};
pub use copies::{LIST_BYTES, PeerPtrs};
pub use copy::{CHUNK, CopyParams, LineMove, ScaleMove, Side, copy};
pub use header::{CountParams, Header, OUT_OF_STEP, REFUSAL, WITHDRAWN, add_to_count, flag_offset};
pub use link::{DeviceComm, NEAR_PEERS};
pub use outputs::{Output, Outputs};
pub use parts::{Order, Shards};
pub use sum::{SumParams, SumRowsParams, sum, sum_rows};

use warpweld_simt::global::DevPtr;

use crate::quant::Quantized;
use crate::row::RowParams;

/// The rows, with the options that no collective has compiled out.
#[cfg_attr(gpu, inline(always))]
fn without_limits(rows: &RowParams) -> RowParams {
    let quantized = Quantized { clamp: DevPtr::NULL, sums: DevPtr::NULL, ..rows.quantized };
    RowParams { quantized, ..*rows }
}
