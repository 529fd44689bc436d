//! The addresses of block scales. One formula, with no branch, covers every layout.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::math::wide_product;

use crate::batch::Divisor;

/// A batch of matrices of scales.
///
/// The tiled layouts store a *band* of rows together, and in it the columns in *quads* of four. A tile of
/// the 128 x 4 layout, for example, is one quad of a band of 128 rows. The linear layouts are special cases.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScaleGrid {
    /// The first scale.
    pub base: DevPtr<u8>,
    /// The distance from one entry to the next.
    pub entry_bytes: u64,
    /// The distance from one band to the next.
    pub band_bytes: u64,
    /// A band has `1 << band_shift` rows.
    pub band_shift: u32,
    /// The distance from one row of a band to the next. Every 32 rows start over, 4 bytes further on.
    pub row_bytes: u32,
    /// The distance from one quad to the next.
    pub quad_bytes: u32,
    /// The distance from one column of a quad to the next.
    pub column_bytes: u32,
    /// The size of a scale: 1 or 4.
    pub scale_bytes: u32,
    /// `1 << height_shift` rows of data share a row of scales.
    pub height_shift: u32,
    /// The number of rows of data in an entry.
    pub data_rows: Divisor,
    /// The row of data that the kernel counts as row 0, if it is launched on part of the tensor.
    pub first_row: u32,
}

impl ScaleGrid {
    /// The first scale for a row of data, counted through the whole batch.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(&self, data_row: u32) -> DevPtr<u8> {
        let (entry, row) = self.data_rows.split(self.first_row + data_row);
        self.entry_row(entry, row)
    }

    /// The first scale for a row of data, counted within its entry.
    #[cfg_attr(gpu, inline(always))]
    pub fn entry_row(&self, entry: u32, data_row: u32) -> DevPtr<u8> {
        self.scale_row(entry, data_row >> self.height_shift)
    }

    /// The first scale in a row of scales.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn scale_row(&self, entry: u32, row: u32) -> DevPtr<u8> {
        let (band, within) = (row >> self.band_shift, row & ((1 << self.band_shift) - 1));
        let start = u64::from(entry) * self.entry_bytes + u64::from(band) * self.band_bytes;
        self.base.offset(start + u64::from(within % 32 * self.row_bytes + within / 32 * 4))
    }

    /// A scale of the row that starts at `row`.
    #[cfg_attr(gpu, inline(always))]
    pub fn column(&self, row: DevPtr<u8>, column: u32) -> DevPtr<u8> {
        let quad = wide_product(column / 4, self.quad_bytes);
        row.offset(quad + u64::from(column % 4) * u64::from(self.column_bytes))
    }

    /// Whether a scale is one byte, and not an `f32`.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn holds_bytes(&self) -> bool {
        self.scale_bytes == 1
    }

    /// Loads the bits of a scale.
    ///
    /// # Safety
    /// `at` is a readable scale of this grid.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn load(&self, at: DevPtr<u8>) -> u32 {
        // SAFETY: `at` is readable, and the load has the size of a scale.
        unsafe { if self.holds_bytes() { at.load().into() } else { at.cast::<u32>().load() } }
    }

    /// Stores the bits of a scale.
    ///
    /// # Safety
    /// `at` is a scale of this grid that no other thread touches.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn store(&self, at: DevPtr<u8>, bits: u32) {
        // SAFETY: `at` is this thread's, and the store has the size of a scale.
        unsafe {
            if self.holds_bytes() { at.store(bits as u8) } else { at.cast::<u32>().store(bits) }
        }
    }
}
