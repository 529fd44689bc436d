//! Fills in what a quantizer leaves out of each row: the codes past its end, and the global scale of a row
//! that is beyond its entry's row count.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint;

use crate::batch::{Batch, Divisor};
use crate::matrix::Matrix;

/// The part of [`Padding`](super::Padding) that goes by rows of data. Each row is cut into *pieces*.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RowPadding {
    /// The codes that follow each row's values, if there are any. Those of a valid row become 0.
    pub codes: Matrix,
    /// A computed global scale for each row, or null. That of an unused row becomes 1.
    pub global_scales: DevPtr<u32>,
    /// The number of pieces in all rows.
    pub pieces: u32,
    /// The number of pieces in a row.
    pub row_pieces: Divisor,
    /// The bytes of codes in a piece: 1, or 4 if every piece is an aligned word.
    pub piece_bytes: u32,
    /// Unused. It keeps the struct free of padding bytes.
    pub unused: u32,
}

impl RowPadding {
    /// Fills every `threads`th piece from `index` on.
    ///
    /// # Safety
    /// The previous kernel has finished, the batch has these rows, and no other thread has this `index`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn fill_share(&self, batch: &Batch, [mut index, threads]: [u32; 2]) {
        // SAFETY: the tensor has these pieces, and no quantizing thread writes them.
        unsafe {
            while index < self.pieces {
                hint::no_unroll();
                let (row, piece) = self.row_pieces.split(index);
                let (entry, row_in_entry) = batch.rows.split(row);
                if row_in_entry >= batch.count(entry).rows {
                    if piece == 0 && !self.global_scales.is_null() {
                        self.global_scales.at(row).store(1f32.to_bits());
                    }
                } else if self.codes.is_given() {
                    let along = u64::from(piece) * u64::from(self.piece_bytes);
                    let to: DevPtr<u8> =
                        self.codes.base.offset(u64::from(row) * self.codes.row_bytes + along);
                    if self.piece_bytes == 1 { to.store(0) } else { to.cast::<u32>().store(0) }
                }
                index += threads;
            }
        }
    }
}
