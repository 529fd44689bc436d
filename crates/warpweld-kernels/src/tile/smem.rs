//! A swizzled tile in shared memory, and the `ldmatrix` and `stmatrix` accesses to it.

use core::array::from_fn;
use core::marker::PhantomData;

use warpweld_simt::arch::has_sm90;
use warpweld_simt::hint::{afresh, opaque};
use warpweld_simt::matrix;
use warpweld_simt::shared::{SharedPtr, swizzled};
use warpweld_simt::warp::lane_id;

use super::fragment::{FragA, Pair};
use super::shape::{FRAG_SIZE, FRAGS, ROW_BYTES, TILE_BYTES, WARP_ROWS};
use crate::element::Half;

/// Swizzled rows of `T` in shared memory.
#[derive(Clone, Copy)]
pub struct SmemTile<T>(SharedPtr, PhantomData<T>);

/// The order in which a square of 16 x 16 gives its four quarters.
#[derive(Clone, Copy)]
enum Order {
    DownFirst,
    AcrossFirst,
}

impl<T: Half> SmemTile<T> {
    /// The tile at an address that is a multiple of 128, or of [`ALIGNMENT`].
    #[cfg_attr(gpu, inline(always))]
    pub fn at(address: SharedPtr) -> Self {
        Self(address, PhantomData)
    }

    /// Its first byte.
    #[cfg_attr(gpu, inline(always))]
    pub fn address(self) -> SharedPtr {
        self.0
    }

    /// The tile `tiles` further on.
    #[cfg_attr(gpu, inline(always))]
    pub fn after(self, tiles: u32) -> Self {
        Self::at(self.0.offset(tiles * TILE_BYTES))
    }

    /// The address of an element.
    #[cfg_attr(gpu, inline(always))]
    pub fn element(self, row: u32, column: u32) -> SharedPtr {
        self.0.offset(swizzled(row * ROW_BYTES + 2 * column))
    }

    /// The row that this lane names, of the square that is `down` and `across` squares in.
    #[cfg_attr(gpu, inline(always))]
    fn lane_row(self, down: u32, across: u32, order: Order) -> SharedPtr {
        let (lane, second, later) = (lane_id(), lane_id() / 8 % 2, lane_id() / 16);
        let (lower, right) = match order {
            Order::DownFirst => (second, later),
            Order::AcrossFirst => (later, second),
        };
        let within = swizzled((8 * lower + lane % 8) * ROW_BYTES + 16 * right);
        self.0.offset((within ^ (2 * FRAG_SIZE * across)) + down * FRAG_SIZE * ROW_BYTES)
    }

    /// A square of 16 x 16, as a left operand.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_a(self, down: u32, across: u32) -> [u32; 4] {
        // SAFETY: the caller's duty.
        unsafe { matrix::load::<false>(self.lane_row(down, across, Order::DownFirst)) }
    }

    /// One of its strips.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_rows(self, warp_tile: u32) -> FragA<T> {
        // SAFETY: the caller's duty.
        FragA::new(from_fn(|step| unsafe { self.load_a(warp_tile, step as u32) }))
    }

    /// [`Self::load_rows`] in or after a loop that has no registers to keep the four addresses in.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_rows_afresh(self, warp_tile: u32, counter: u32) -> FragA<T> {
        let across = |step: usize| opaque(afresh(step as u32, counter));
        // SAFETY: the caller's duty.
        FragA::new(from_fn(|step| unsafe { self.load_a(warp_tile, across(step)) }))
    }

    /// A strip of its transpose.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_columns(self, warp_tile: u32) -> FragA<T> {
        let row = |step: usize| self.lane_row(step as u32, warp_tile, Order::AcrossFirst);
        // SAFETY: the caller's duty.
        FragA::new(from_fn(|step| unsafe { matrix::load::<true>(row(step)) }))
    }

    /// Writes one of its strips.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_rows(self, warp_tile: u32, values: FragA<T>) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90() {
                for step in 0..FRAGS {
                    let row = self.lane_row(warp_tile, step as u32, Order::DownFirst);
                    matrix::store::<false>(row, values.fragments[step]);
                }
            } else {
                for pair in Pair::all() {
                    let to = self.element(WARP_ROWS * warp_tile + pair.row(), pair.column());
                    to.store_f32(f32::from_bits(values.bits(pair)));
                }
            }
        }
    }

    /// Writes a strip of its transpose.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_columns(self, warp_tile: u32, values: FragA<T>) {
        // SAFETY: the caller's duty.
        unsafe {
            if has_sm90() {
                for step in 0..FRAGS {
                    let row = self.lane_row(step as u32, warp_tile, Order::AcrossFirst);
                    matrix::store::<true>(row, values.fragments[step]);
                }
            } else {
                for pair in Pair::all() {
                    for half in 0..2 {
                        // The swizzle repeats every eight rows, so four addresses serve all pairs.
                        let to = self
                            .element(Pair(0).column() + half, WARP_ROWS * warp_tile + pair.row());
                        let to = to.offset(pair.pack_column() * ROW_BYTES);
                        to.store_u16((values.bits(pair) >> (16 * half)) as u16);
                    }
                }
            }
        }
    }

    /// Sixteen terms of sixteen columns, as the right operands of two `mma`. If `TRANSPOSED`, of rows.
    ///
    /// # Safety
    /// See the [module](self).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_b<const TRANSPOSED: bool>(self, step: u32, fragment: usize) -> [u32; 4] {
        // SAFETY: the caller's duty.
        unsafe {
            match TRANSPOSED {
                true => {
                    matrix::load::<false>(self.lane_row(fragment as u32, step, Order::AcrossFirst))
                }
                false => {
                    matrix::load::<true>(self.lane_row(step, fragment as u32, Order::DownFirst))
                }
            }
        }
    }
}
