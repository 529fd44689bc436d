//! The walk for work that needs no whole row: each block takes one tile. It has no epilogue.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::math::max_magnitude_or_nan;
use warpweld_simt::{grid, hint, thread};

use super::{Reducer, RowParams, Source};
use crate::batch::{Batch, Divisor};
use crate::element::Element;
use crate::matrix::PackCoord;
use crate::quant::Blocking;

/// How the entries of a batch are cut into tiles. A thread stays in one row of its tile.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tiles {
    /// Tiles along a row.
    pub across: Divisor,
    /// Tiles down an entry.
    pub down: Divisor,
    /// `1 << lane_shift` neighbouring threads share a row: at least those that share a scale.
    pub lane_shift: u32,
    /// How many steps they take along it. In a square that shares a scale, they take all at once.
    pub steps: u32,
}

/// A step is `PACKS` neighbouring packs, and a thread has the loads of `STEPS` in flight at once.
/// Unless `WHOLE`, packs may be ragged or not aligned, and `PACKS` is 1.
pub struct Elementwise<const PACKS: usize, const STEPS: usize, const WHOLE: bool>;

impl<const PACKS: usize, const STEPS: usize, const WHOLE: bool> Elementwise<PACKS, STEPS, WHOLE> {
    /// Waits for the kernel before, and does the tile that has this block's number.
    ///
    /// # Safety
    /// The whole block calls this. The tile exists, and every matrix has the shape. If a scale spans
    /// the tile, the block has [`super::shared_bytes`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn run<T: Element>(
        rows: &RowParams,
        batch: &Batch,
        tiles: &Tiles,
        mut source: impl Source<T>,
    ) {
        let RowParams { shape, plain, quantized, .. } = rows;
        let (band, across) = tiles.across.split(thread::block_idx_x());
        let (entry, down) = tiles.down.split(band);
        let (me, lanes) = (thread::thread_idx_x(), 1 << tiles.lane_shift);
        let top = down * (thread::block_dim_x() >> tiles.lane_shift);
        let row_in_entry = top + (me >> tiles.lane_shift);
        let row = entry * batch.rows.value() + row_in_entry;
        let mut first_pack = (across * tiles.steps * lanes + (me & (lanes - 1))) * PACKS as u32;
        let (step_packs, mut steps_left) = (lanes * PACKS as u32, tiles.steps);
        let scales = quantized.grid.entry_row(entry, row_in_entry);
        grid::follow_predecessor();
        // SAFETY: the caller's duty. Whole blocks leave early, and take the same number of steps.
        unsafe {
            let count = batch.count(entry);
            if top >= count.rows {
                return;
            }
            let end = if row_in_entry < count.rows { shape.packs } else { 0 };
            let slots = |first_pack: u32, steps_left: u32| -> [[PackCoord; PACKS]; STEPS] {
                from_fn(|step| {
                    let first = first_pack + step as u32 * step_packs;
                    let exists = (first < end) & (step == 0 || (step as u32) < steps_left);
                    from_fn(|i| PackCoord {
                        exists,
                        ..shape.slot_if_whole(row, first + i as u32, WHOLE)
                    })
                })
            };
            let mut values = Self::fetch(&source, slots(first_pack, steps_left));
            source.open();
            let mut factors = quantized.factors::<T>(quantized.load());
            let mut reducer = Reducer::new(rows);
            loop {
                hint::no_unroll();
                let at = slots(first_pack, steps_left);
                for step in 0..STEPS {
                    for i in 0..PACKS {
                        values[step][i] = source.complete(at[step][i], values[step][i]);
                    }
                }
                if count.is_bad {
                    let entry = hint::afresh(entry, steps_left);
                    values = [[batch.reject::<T>(entry); PACKS]; STEPS];
                }
                if quantized.blocking.spans_tile() {
                    let mut largest = quantized.amax::<T, PACKS>(values[0]);
                    for step in 1..STEPS {
                        let next = quantized.amax::<T, PACKS>(values[step]);
                        largest = max_magnitude_or_nan(largest, next);
                    }
                    let largest = reducer.max(shape.group(), largest);
                    factors.multiplier =
                        quantized.tile_multiplier(scales, across, largest, me == 0);
                }
                for step in 0..STEPS {
                    if step == 0 || (step as u32) < steps_left {
                        for i in 0..PACKS {
                            if at[step][i].exists {
                                plain.store_if_given::<T>(at[step][i], values[step][i]);
                            }
                        }
                        quantized.store::<T, PACKS>(at[step][0], values[step], &factors, scales);
                    }
                }
                if steps_left <= STEPS as u32 || quantized.blocking == Blocking::SQUARE {
                    return;
                }
                steps_left -= STEPS as u32;
                first_pack += STEPS as u32 * step_packs;
                values = Self::fetch(&source, slots(first_pack, steps_left));
            }
        }
    }

    /// # Safety
    /// The slots are this thread's.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch<T: Element>(
        source: &impl Source<T>,
        slots: [[PackCoord; PACKS]; STEPS],
    ) -> [[T::Pack; PACKS]; STEPS] {
        let mut values = [[T::Pack::zeroed(); PACKS]; STEPS];
        for step in 0..STEPS {
            for i in 0..PACKS {
                // SAFETY: the caller's duty.
                values[step][i] = unsafe { source.fetch(slots[step][i]) };
            }
        }
        values
    }
}
