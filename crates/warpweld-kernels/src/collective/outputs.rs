//! Fills the outputs of a failed call with NaN.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::Line;
use warpweld_simt::{hint, thread};

use crate::matrix::Matrix;

/// A word of all ones is NaN in every float type, including the types of scales.
pub(crate) const NAN_LINE: Line = [u32::MAX; 4];
const LINE_BYTES: u64 = size_of::<Line>() as u64;

/// The bytes of one output.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Output {
    /// Where the output's rows start.
    pub matrix: Matrix,
    /// The number of rows. An output that was not given has none.
    pub rows: u64,
    /// The size of each row.
    pub bytes: u64,
}

impl Output {
    /// Sets every bit. One CTA does all of it, because the other CTAs may have ended without failing.
    ///
    /// # Safety
    /// The output is writable, and the whole CTA calls this after its last other store to it.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn fill_with_nan(&self) {
        let (tid, threads) = (u64::from(thread::thread_idx_x()), u64::from(thread::block_dim_x()));
        for row in 0..self.rows {
            hint::no_unroll();
            let start = self.matrix.base.offset::<u8>(row * self.matrix.row_bytes);
            let aligned = start.address().is_multiple_of(LINE_BYTES);
            let whole = if aligned { self.bytes / LINE_BYTES * LINE_BYTES } else { 0 };
            let (mut line, mut byte) = (tid * LINE_BYTES, whole + tid);
            while line < whole {
                hint::no_unroll();
                // SAFETY: the line is aligned, and inside the row.
                unsafe { start.offset::<Line>(line).store(NAN_LINE) };
                line += threads * LINE_BYTES;
            }
            while byte < self.bytes {
                hint::no_unroll();
                // SAFETY: the byte is inside the row.
                unsafe { start.offset::<u8>(byte).store(u8::MAX) };
                byte += threads;
            }
        }
    }
}

/// All outputs that a call can have: `y`, `z`, the codes and the scales.
pub type Outputs = [Output; 4];
