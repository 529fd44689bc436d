//! Moves tiles between device memory and shared memory.

use warpweld_simt::async_copy::copy_or_zero;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::warp::lane_id;

use super::{STRIP, TILE, Tile};
use crate::element::{Half, PACK};

const PACKS_IN_ROW: u32 = TILE / PACK as u32;
/// A warp moves this many rows at once, and takes as many turns over a strip.
const ROWS_AT_ONCE: u32 = 4;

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
    #[inline(always)]
    pub fn right(self, columns: u32) -> Self {
        let corner = self.corner.offset(2 * u64::from(columns));
        Self { corner, columns: self.columns.saturating_sub(columns), ..self }
    }

    /// The window that starts `rows` further down.
    #[inline(always)]
    pub fn down(self, rows: u32) -> Self {
        let corner = self.corner.offset(u64::from(rows) * self.row_bytes);
        Self { corner, rows: self.rows.saturating_sub(rows), ..self }
    }

    #[inline(always)]
    fn is_aligned(&self) -> bool {
        (self.corner.address() | self.row_bytes).is_multiple_of(size_of::<Line>() as u64)
    }

    /// This lane's pack in one turn over a strip: its row, column and address, and whether it exists.
    #[inline(always)]
    fn pack(&self, strip: u32, turn: u32) -> (u32, u32, DevPtr<Line>, bool) {
        let first = STRIP * strip + lane_id() / PACKS_IN_ROW;
        let (row, column) = (first + ROWS_AT_ONCE * turn, lane_id() % PACKS_IN_ROW * PACK as u32);
        let address = self.down(first).right(column).down(ROWS_AT_ONCE * turn).corner;
        (row, column, address.cast(), (row < self.rows) & (column < self.columns))
    }

    /// Starts to copy one strip of `tile`, in this thread's open group of copies.
    ///
    /// # Safety
    /// The window is readable, and nobody touches the strip until the group has been waited for.
    #[inline(always)]
    pub unsafe fn fill<T: Half>(&self, tile: Tile<T>, strip: u32) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.is_aligned() & (self.rows.min(self.columns) >= TILE) {
                for turn in 0..STRIP / ROWS_AT_ONCE {
                    let (row, column, from, _) = self.pack(strip, turn);
                    copy_or_zero(tile.element(row, column), from, true);
                }
                return;
            }
            for turn in 0..opaque(STRIP / ROWS_AT_ONCE) {
                no_unroll();
                let (row, column, from, exists) = self.pack(strip, turn);
                if self.is_aligned() {
                    copy_or_zero(tile.element(row, column), from, exists);
                } else {
                    let [line] =
                        if exists { T::load_some(from.cast(), PACK as u32) } else { [[0; 4]] };
                    tile.element(row, column).store_line(line);
                }
            }
        }
    }

    /// Stores one strip of `tile`. Each lane reads the cells that it would [fill](Self::fill).
    ///
    /// # Safety
    /// The window is writable, and nobody is writing the strip.
    #[inline(always)]
    pub unsafe fn drain<T: Half>(&self, tile: Tile<T>, strip: u32) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.is_aligned() {
                let mut lines = [[0; 4]; (STRIP / ROWS_AT_ONCE) as usize];
                for turn in 0..STRIP / ROWS_AT_ONCE {
                    let (row, column, ..) = self.pack(strip, turn);
                    lines[turn as usize] = tile.element(row, column).load_line();
                }
                for turn in 0..STRIP / ROWS_AT_ONCE {
                    if let (.., to, true) = self.pack(strip, turn) {
                        to.store(lines[turn as usize]);
                    }
                }
                return;
            }
            for turn in 0..opaque(STRIP / ROWS_AT_ONCE) {
                no_unroll();
                if let (row, column, to, true) = self.pack(strip, turn) {
                    T::store_some(to.cast(), PACK as u32, [tile.element(row, column).load_line()]);
                }
            }
        }
    }
}
