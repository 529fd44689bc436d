//! Where scales lie. One formula, with no branch, covers every layout.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::{hint, thread};

use crate::batch::{Batch, Divisor};

/// A batch of matrices of scales. Rows come in *bands*, and columns in *quads* of four.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScaleGrid {
    /// The first scale.
    pub base: DevPtr<u8>,
    /// From one entry to the next.
    pub entry_bytes: u64,
    /// From one band to the next.
    pub band_bytes: u64,
    /// A band has `1 << band_shift` rows.
    pub band_shift: u32,
    /// From one row of a band to the next. After 32 rows they start again, a quad further on.
    pub row_bytes: u32,
    /// From one quad to the next.
    pub quad_bytes: u32,
    /// From one column of a quad to the next.
    pub column_bytes: u32,
    /// The size of a scale: 1 or 4.
    pub scale_bytes: u32,
    /// `1 << height_shift` rows of data share a row of scales.
    pub height_shift: u32,
    /// Rows of data in an entry.
    pub data_rows: Divisor,
    /// The row of data that a walk counts as 0.
    pub first_row: u32,
}

impl ScaleGrid {
    /// The first scale for a row of data, counted through the whole batch.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(&self, data_row: u32) -> DevPtr<u8> {
        let (entry, row) = self.data_rows.split(self.first_row + data_row);
        self.entry_row(entry, row)
    }

    /// The same for a row of one entry.
    #[cfg_attr(gpu, inline(always))]
    pub fn entry_row(&self, entry: u32, data_row: u32) -> DevPtr<u8> {
        self.scale_row(entry, data_row >> self.height_shift)
    }

    #[cfg_attr(gpu, inline(always))]
    fn scale_row(&self, entry: u32, row: u32) -> DevPtr<u8> {
        let (band, within) = (row >> self.band_shift, row & ((1 << self.band_shift) - 1));
        let start = u64::from(entry) * self.entry_bytes + u64::from(band) * self.band_bytes;
        self.base.offset(start + u64::from(within % 32 * self.row_bytes + within / 32 * 4))
    }

    /// A scale of the row that starts at `row`.
    #[cfg_attr(gpu, inline(always))]
    pub fn column(&self, row: DevPtr<u8>, column: u32) -> DevPtr<u8> {
        let quad = u64::from(column / 4) * u64::from(self.quad_bytes);
        row.offset(quad + u64::from(column % 4) * u64::from(self.column_bytes))
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn holds_bytes(&self) -> bool {
        self.scale_bytes == 1
    }

    /// # Safety
    /// `at` is a readable scale of this grid.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn load(&self, at: DevPtr<u8>) -> u32 {
        // SAFETY: the caller's duty.
        unsafe { if self.holds_bytes() { at.load().into() } else { at.cast::<u32>().load() } }
    }

    /// # Safety
    /// `at` is a scale of this grid that no other thread touches.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn store(&self, at: DevPtr<u8>, bits: u32) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.holds_bytes() { at.store(bits as u8) } else { at.cast::<u32>().store(bits) }
        }
    }
}

/// The zeroing of scales that belong to no data: a layout's padding, and rows that do not count.
/// The last blocks of a grid do it, so that it needs no launch of its own.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Padding {
    /// The first block that does this.
    pub first_block: u32,
    /// Quads to look at, in all entries.
    pub quads: u32,
    /// The first row of scales that may need it.
    pub first_row: u32,
    /// Rows from there to the entry's end.
    pub rows: Divisor,
    /// Quads in a row.
    pub row_quads: Divisor,
    /// Columns that belong to data.
    pub columns: u32,
    /// Columns that are stored.
    pub stored_columns: u32,
    /// Whether each quad is a whole, aligned word.
    pub in_words: u32,
}

impl Padding {
    /// Whether this block has no other work.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn is_mine(&self) -> bool {
        thread::block_idx_x() >= self.first_block
    }

    /// Waits for the kernel before, and does this thread's share. Rows that do not count also get 0
    /// in `sums`, unless that is null.
    ///
    /// # Safety
    /// [`Self::is_mine`], and all arguments describe one tensor.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn clear(&self, grid: &ScaleGrid, batch: &Batch, sums: DevPtr<u32>) {
        let threads = (thread::grid_dim_x() - self.first_block) * thread::block_dim_x();
        let block = thread::block_idx_x() - self.first_block;
        let index = block * thread::block_dim_x() + thread::thread_idx_x();
        follow_predecessor();
        // SAFETY: the caller's duty.
        unsafe {
            self.clear_share(grid, [index, threads], |entry, row| {
                let unused = row << grid.height_shift >= batch.count(entry).rows;
                if unused && !sums.is_null() {
                    sums.at(entry * batch.rows.value() + row).store(0);
                }
                unused
            });
        }
    }

    /// The same for one matrix whose rows all count, in a kernel that has no blocks to spare.
    ///
    /// # Safety
    /// The whole grid calls this, after the kernel before has finished.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn clear_with_whole_grid(&self, grid: &ScaleGrid) {
        let share = [thread::index_1d(), thread::num_threads()];
        // SAFETY: the caller's duty.
        unsafe { self.clear_share(grid, share, |_, row| row >= grid.data_rows.value()) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn clear_share(
        &self,
        grid: &ScaleGrid,
        [mut index, threads]: [u32; 2],
        is_unused: impl Fn(u32, u32) -> bool,
    ) {
        // SAFETY: the caller's duty. No quantizing thread writes these scales.
        unsafe {
            while index < self.quads {
                hint::no_unroll();
                let (strip, row) = self.rows.split(index);
                let ((entry, quad), row) = (self.row_quads.split(strip), self.first_row + row);
                let (unused, scales) = (is_unused(entry, row), grid.scale_row(entry, row));
                if unused && self.in_words != 0 {
                    grid.column(scales, 4 * quad).cast::<u32>().store(0);
                } else {
                    let mut column = if unused { 4 * quad } else { self.columns.max(4 * quad) };
                    while column < self.stored_columns.min(4 * quad + 4) {
                        hint::no_unroll();
                        grid.store(grid.column(scales, column), 0);
                        column += 1;
                    }
                }
                index += threads;
            }
        }
    }
}
