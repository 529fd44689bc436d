//! Moves tiles between global memory and shared memory, with `cp.async` where alignment allows.

use warpweld_simt::async_copy::copy_or_zero;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::{no_unroll, opaque, opaque_address, opaque_shared};
use warpweld_simt::shared::{SharedPtr, swizzled};
use warpweld_simt::warp::lane_id;

use super::shape::{ROW_BYTES, TILE, WARP_ROWS};
use super::smem::SmemTile;
use crate::element::{Half, PACK};

const PACKS_IN_ROW: u32 = TILE / PACK as u32;
/// The number of rows that a warp moves with one 16-byte access in each lane.
const ROWS_PER_COPY: u32 = 4;
/// The number of such accesses that cover a warp tile.
pub const COPY_ITERS: usize = (WARP_ROWS / ROWS_PER_COPY) as usize;

/// The part of a matrix in global memory that a tile maps to. Loading it fills the tile with zeros
/// beyond the matrix's rows and columns.
#[derive(Clone, Copy)]
pub struct GlobalTile {
    /// The address of the first element.
    pub base: DevPtr<u8>,
    /// The stride in bytes from one row to the next.
    pub row_bytes: u64,
    /// The number of rows from here to the matrix's end. It may be more than a tile has.
    pub rows: u32,
    /// The number of columns from here to the matrix's end, a multiple of 8.
    pub columns: u32,
}

impl GlobalTile {
    /// The tile that starts `columns` further right.
    #[cfg_attr(gpu, inline(always))]
    pub fn right(self, columns: u32) -> Self {
        let base = self.base.offset(2 * u64::from(columns));
        Self { base, columns: self.columns.saturating_sub(columns), ..self }
    }

    /// The tile that starts `rows` further down.
    #[cfg_attr(gpu, inline(always))]
    pub fn down(self, rows: u32) -> Self {
        let base = self.base.offset(u64::from(rows) * self.row_bytes);
        Self { base, rows: self.rows.saturating_sub(rows), ..self }
    }

    /// Whether every row is aligned for 16-byte accesses.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_aligned(&self) -> bool {
        (self.base.address() | self.row_bytes).is_multiple_of(size_of::<Line>() as u64)
    }

    /// Locates the pack that this lane moves in one iteration over a warp tile. Returns its shared
    /// address, its global address, and whether the matrix has it.
    #[cfg_attr(gpu, inline(always))]
    fn pack<T: Half>(
        &self,
        tile: SmemTile<T>,
        warp_tile: u32,
        iter: u32,
    ) -> (SharedPtr, DevPtr<Line>, bool) {
        let (row, column) = (lane_id() / PACKS_IN_ROW, lane_id() % PACKS_IN_ROW * PACK as u32);
        // The swizzle repeats every other iteration, so two addresses serve all iterations.
        let within = swizzled(row * ROW_BYTES + 2 * column) ^ (iter % 2 * ROWS_PER_COPY * 16);
        let smem_ptr =
            opaque_shared(tile.address().offset(WARP_ROWS * warp_tile * ROW_BYTES + within));
        let (first, later) = (WARP_ROWS * warp_tile + row, ROWS_PER_COPY * iter);
        let address = opaque_address(self.down(first).right(column).base);
        (
            smem_ptr.offset(later * ROW_BYTES),
            address.offset(u64::from(later) * self.row_bytes),
            first + later < if column < self.columns { self.rows } else { 0 },
        )
    }

    /// Starts to load one warp tile of `tile`, in this thread's open `cp.async` group.
    ///
    /// # Safety
    /// The whole warp calls this. The matrix is readable, and no thread touches the warp tile until
    /// the group has been waited for.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_async<T: Half>(&self, tile: SmemTile<T>, warp_tile: u32) {
        // SAFETY: only packs that the matrix has are read, and the caller has reserved the warp
        // tile for this load.
        unsafe {
            if self.is_aligned() & (self.rows.min(self.columns) >= TILE) {
                for iter in 0..COPY_ITERS as u32 {
                    let (smem_ptr, from, _) = self.pack(tile, warp_tile, iter);
                    copy_or_zero(smem_ptr, from, true);
                }
                return;
            }
            for iter in 0..opaque(COPY_ITERS as u32) {
                no_unroll();
                let (smem_ptr, from, exists) = self.pack(tile, warp_tile, iter);
                if self.is_aligned() {
                    copy_or_zero(smem_ptr, from, exists);
                } else {
                    let [line] =
                        if exists { T::load_some(from.cast(), PACK as u32) } else { [[0; 4]] };
                    smem_ptr.store_line(line);
                }
            }
        }
    }

    /// Like [`Self::load_async`], but loads only the warp tile's first fragment. The other
    /// fragments keep what they held.
    ///
    /// # Safety
    /// The conditions of [`Self::load_async`] hold, and the matrix [is aligned](Self::is_aligned).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_fragment_async<T: Half>(&self, tile: SmemTile<T>, warp_tile: u32) {
        let (row, column) = (WARP_ROWS * warp_tile + lane_id() / 2, lane_id() % 2 * PACK as u32);
        let (from, exists) =
            (self.down(row).right(column).base, (row < self.rows) & (column < self.columns));
        // SAFETY: the pack is aligned, and is read only if the matrix has it. The caller has
        // reserved the warp tile.
        unsafe { copy_or_zero(tile.element(row, column), from.cast(), exists) }
    }

    /// Stores one warp tile of `tile`. Each lane reads the very bytes that it writes in
    /// [`Self::load_async`], so the warp can reload the tile with no barrier between.
    ///
    /// # Safety
    /// The whole warp calls this. The matrix is writable, and no thread is writing the warp tile.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<T: Half>(&self, tile: SmemTile<T>, warp_tile: u32) {
        // SAFETY: only packs that the matrix has are written, and the warp tile is not being
        // written.
        unsafe {
            if self.is_aligned() {
                return self.store_aligned::<T, COPY_ITERS>(tile, warp_tile);
            }
            for iter in 0..opaque(COPY_ITERS as u32) {
                no_unroll();
                if let (smem_ptr, to, true) = self.pack(tile, warp_tile, iter) {
                    T::store_some(to.cast(), PACK as u32, [smem_ptr.load_line()]);
                }
            }
        }
    }

    /// Stores `COUNT` iterations' packs from the start of `warp_tile` on. All shared loads are
    /// issued before the first store.
    ///
    /// # Safety
    /// The conditions of [`Self::store`] hold for all those rows, and the matrix [is
    /// aligned](Self::is_aligned).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_aligned<T: Half, const COUNT: usize>(
        &self,
        tile: SmemTile<T>,
        warp_tile: u32,
    ) {
        let mut lines = [[0; 4]; COUNT];
        // SAFETY: every pack is aligned, and only those that the matrix has are written.
        unsafe {
            for iter in 0..COUNT {
                lines[iter] = self.pack(tile, warp_tile, iter as u32).0.load_line();
            }
            for iter in 0..COUNT {
                let (_, to, exists) = self.pack(tile, warp_tile, iter as u32);
                to.store_if(exists, lines[iter]);
            }
        }
    }
}
