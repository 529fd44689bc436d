//! Moves tiles between device memory and shared memory.

use warpweld_simt::async_copy::copy_or_zero;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::{no_unroll, opaque, opaque_address, opaque_shared};
use warpweld_simt::shared::{SharedPtr, swizzled};
use warpweld_simt::warp::lane_id;

use super::shape::{ROW_BYTES, STRIP, TILE};
use super::smem::Tile;
use crate::element::{Half, PACK};

const PACKS_IN_ROW: u32 = TILE / PACK as u32;
/// A warp moves this many rows at once.
const ROWS_AT_ONCE: u32 = 4;
/// The turns that a warp takes over a strip.
pub const TURNS: usize = (STRIP / ROWS_AT_ONCE) as usize;

/// The part of a matrix that a tile stands for. Beyond its rows and columns, the tile is zero.
#[derive(Clone, Copy)]
pub struct Window {
    /// The first element.
    pub corner: DevPtr<u8>,
    /// Bytes from one row to the next.
    pub row_bytes: u64,
    /// How many rows exist. It may be more than a tile has.
    pub rows: u32,
    /// How many columns exist: a multiple of 8.
    pub columns: u32,
}

impl Window {
    /// The window that starts `columns` further right.
    #[cfg_attr(gpu, inline(always))]
    pub fn right(self, columns: u32) -> Self {
        let corner = self.corner.offset(2 * u64::from(columns));
        Self { corner, columns: self.columns.saturating_sub(columns), ..self }
    }

    /// The window that starts `rows` further down.
    #[cfg_attr(gpu, inline(always))]
    pub fn down(self, rows: u32) -> Self {
        let corner = self.corner.offset(u64::from(rows) * self.row_bytes);
        Self { corner, rows: self.rows.saturating_sub(rows), ..self }
    }

    /// Whether every row can be moved in lines.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_aligned(&self) -> bool {
        (self.corner.address() | self.row_bytes).is_multiple_of(size_of::<Line>() as u64)
    }

    /// This lane's pack in one turn over a strip: its cell, its address, and whether it exists.
    #[cfg_attr(gpu, inline(always))]
    fn pack<T: Half>(
        &self,
        tile: Tile<T>,
        strip: u32,
        turn: u32,
    ) -> (SharedPtr, DevPtr<Line>, bool) {
        let (row, column) = (lane_id() / PACKS_IN_ROW, lane_id() % PACKS_IN_ROW * PACK as u32);
        // The swizzle repeats every other turn, so two addresses serve all.
        let within = swizzled(row * ROW_BYTES + 2 * column) ^ (turn % 2 * ROWS_AT_ONCE * 16);
        let cell = opaque_shared(tile.address().offset(STRIP * strip * ROW_BYTES + within));
        let (first, later) = (STRIP * strip + row, ROWS_AT_ONCE * turn);
        let address = opaque_address(self.down(first).right(column).corner);
        (
            cell.offset(later * ROW_BYTES),
            address.offset(u64::from(later) * self.row_bytes),
            first + later < if column < self.columns { self.rows } else { 0 },
        )
    }

    /// Starts to copy one strip of `tile`, in this thread's open group of copies.
    ///
    /// # Safety
    /// The window is readable, and nobody touches the strip until the group has been waited for.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill<T: Half>(&self, tile: Tile<T>, strip: u32) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.is_aligned() & (self.rows.min(self.columns) >= TILE) {
                for turn in 0..TURNS as u32 {
                    let (cell, from, _) = self.pack(tile, strip, turn);
                    copy_or_zero(cell, from, true);
                }
                return;
            }
            for turn in 0..opaque(TURNS as u32) {
                no_unroll();
                let (cell, from, exists) = self.pack(tile, strip, turn);
                if self.is_aligned() {
                    copy_or_zero(cell, from, exists);
                } else {
                    let [line] =
                        if exists { T::load_some(from.cast(), PACK as u32) } else { [[0; 4]] };
                    cell.store_line(line);
                }
            }
        }
    }

    /// [`Self::fill`] for only the strip's first square. The rest keeps what it held.
    ///
    /// # Safety
    /// As for [`Self::fill`], and the window [is aligned](Self::is_aligned).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill_square<T: Half>(&self, tile: Tile<T>, strip: u32) {
        let (row, column) = (STRIP * strip + lane_id() / 2, lane_id() % 2 * PACK as u32);
        let (from, exists) =
            (self.down(row).right(column).corner, (row < self.rows) & (column < self.columns));
        // SAFETY: the caller's duty.
        unsafe { copy_or_zero(tile.element(row, column), from.cast(), exists) }
    }

    /// Stores one strip of `tile`. Each lane reads the cells that it would [fill](Self::fill).
    ///
    /// # Safety
    /// The window is writable, and nobody is writing the strip.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn drain<T: Half>(&self, tile: Tile<T>, strip: u32) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.is_aligned() {
                return self.drain_aligned::<T, TURNS>(tile, strip);
            }
            for turn in 0..opaque(TURNS as u32) {
                no_unroll();
                if let (cell, to, true) = self.pack(tile, strip, turn) {
                    T::store_some(to.cast(), PACK as u32, [cell.load_line()]);
                }
            }
        }
    }

    /// Stores `COUNT` turns from the start of `strip` on, with all its loads under way at once.
    ///
    /// # Safety
    /// As for [`Self::drain`], and the window [is aligned](Self::is_aligned).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn drain_aligned<T: Half, const COUNT: usize>(&self, tile: Tile<T>, strip: u32) {
        let mut lines = [[0; 4]; COUNT];
        // SAFETY: the caller's duty.
        unsafe {
            for turn in 0..COUNT {
                lines[turn] = self.pack(tile, strip, turn as u32).0.load_line();
            }
            for turn in 0..COUNT {
                let (_, to, exists) = self.pack(tile, strip, turn as u32);
                to.store_if(exists, lines[turn]);
            }
        }
    }
}
