//! The schedule for work that needs no whole row: each CTA takes one tile from a producer to the sink.
//! It has no transport and no epilogue.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::math::max_magnitude_or_nan;
use warpweld_simt::{grid, hint, thread};

use crate::batch::{Batch, Divisor};
use crate::element::Element;
use crate::fused::params::RowParams;
use crate::fused::producer::Producer;
use crate::fused::shape::Shape;
use crate::matrix::PackCoord;
use crate::quant::Blocking;

/// How the entries of a batch are cut into tiles. A thread stays in one row of its tile.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tiles {
    /// The number of tiles along a row.
    pub across: Divisor,
    /// The number of tiles down an entry.
    pub down: Divisor,
    /// `1 << lane_shift` neighbouring threads share a row. They include all threads that share a scale.
    pub lane_shift: u32,
    /// How many steps those threads take along the row. In a 128 x 128 block with one scale, all steps
    /// must be in flight at once.
    pub steps: u32,
}

impl Tiles {
    /// Where this CTA's tile lies: its entry, its top row in that entry, and its index along the row.
    #[cfg_attr(gpu, inline(always))]
    fn place(&self) -> [u32; 3] {
        let (tile_row, across) = self.across.split(thread::block_idx_x());
        let (entry, down) = self.down.split(tile_row);
        [entry, down * (thread::block_dim_x() >> self.lane_shift), across]
    }

    /// This thread's row, counted through the batch. A thread that has no row gets some other one.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn row(&self, shape: &Shape, batch: &Batch) -> u32 {
        let [entry, top, _] = self.place();
        let row_in_entry = top + (thread::thread_idx_x() >> self.lane_shift);
        (entry * batch.rows.value() + row_in_entry).min(shape.rows - 1)
    }
}

/// In one step a thread takes `PACKS` neighbouring packs, and it has the loads of `STEPS` steps in flight
/// at once. Unless `WHOLE` is set, packs may be ragged or unaligned, and `PACKS` must be 1.
///
/// `COSTLY` is for a producer that computes for about as long as its loads take. It is then not asked for
/// steps past the tile's end, and its next loads are in flight while the sink works. If the shape asks for
/// it, each thread also prefetches its first pack before it waits for the previous kernel.
pub struct Elementwise<
    const PACKS: usize,
    const STEPS: usize,
    const WHOLE: bool,
    const COSTLY: bool = false,
>;

impl<const PACKS: usize, const STEPS: usize, const WHOLE: bool, const COSTLY: bool>
    Elementwise<PACKS, STEPS, WHOLE, COSTLY>
{
    /// Waits for the previous kernel, and then computes and stores the tile that has this CTA's index.
    ///
    /// # Safety
    /// The whole CTA calls this. The tile exists, and every operand has the shape in `rows`. If one scale
    /// serves the whole tile, the CTA has [`shared_bytes`](crate::fused::shared_bytes).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn run<T: Element>(
        rows: &RowParams,
        batch: &Batch,
        tiles: &Tiles,
        mut producer: impl Producer<T>,
    ) {
        let quantized = rows.quantized.for_row(tiles.row(&rows.shape, batch));
        let rows @ RowParams { shape, quantized, .. } = &RowParams { quantized, ..*rows };
        let [entry, top, across] = tiles.place();
        let (tid, lanes) = (thread::thread_idx_x(), 1 << tiles.lane_shift);
        let row_in_entry = top + (tid >> tiles.lane_shift);
        let row = entry * batch.rows.value() + row_in_entry;
        let mut first_pack = (across * tiles.steps * lanes + (tid & (lanes - 1))) * PACKS as u32;
        let (step_packs, mut steps_left) = (lanes * PACKS as u32, tiles.steps);
        let scales = quantized.grid.entry_row(entry, row_in_entry);
        if COSTLY {
            let at = shape.coord(row, first_pack, WHOLE);
            let exists = at.exists & (row_in_entry < batch.rows.value()) & (shape.prefetches != 0);
            // SAFETY: every operand has the shape in `rows`, even beyond the row counts.
            unsafe { producer.prefetch(PackCoord { exists, ..at }) };
        }
        grid::follow_predecessor();
        // SAFETY: the previous kernel has finished, and each thread touches only its own packs. A CTA
        // returns early as a whole, and all its threads take the same number of steps.
        unsafe {
            let count = batch.count(entry);
            if top >= count.rows {
                return;
            }
            let end = if row_in_entry < count.rows { shape.packs } else { 0 };
            let coords = |first_pack: u32, steps_left: u32| -> [[PackCoord; PACKS]; STEPS] {
                from_fn(|step| {
                    let first = first_pack + step as u32 * step_packs;
                    let exists = (first < end) & (step == 0 || (step as u32) < steps_left);
                    from_fn(|i| PackCoord { exists, ..shape.coord(row, first + i as u32, WHOLE) })
                })
            };
            let mut loaded = Self::load(&producer, coords(first_pack, steps_left));
            producer.open();
            let mut sink = rows.sink::<T>(quantized.load_scales());
            let mut reducer = rows.reducer();
            loop {
                hint::no_unroll();
                let at = coords(first_pack, steps_left);
                let mut values = [[T::Pack::zeroed(); PACKS]; STEPS];
                for step in 0..STEPS {
                    if !COSTLY || step == 0 || (step as u32) < steps_left {
                        values[step] = producer.produce(loaded[step]);
                    }
                }
                if COSTLY && steps_left > STEPS as u32 {
                    let next = first_pack + STEPS as u32 * step_packs;
                    loaded = Self::load(&producer, coords(next, steps_left - STEPS as u32));
                }
                if count.is_bad {
                    let entry = hint::afresh(entry, steps_left);
                    values = [[batch.reject::<T>(entry); PACKS]; STEPS];
                }
                if quantized.blocking.spans_tile() {
                    let mut amax = sink.amax::<T, PACKS>(values[0]);
                    for step in 1..STEPS {
                        amax = max_magnitude_or_nan(amax, sink.amax::<T, PACKS>(values[step]));
                    }
                    sink.set_tile_scale(scales, across, reducer.max(shape.group(), amax), tid == 0);
                }
                for step in 0..STEPS {
                    if step == 0 || (step as u32) < steps_left {
                        for i in 0..PACKS {
                            if at[step][i].exists {
                                sink.store_output::<T>(at[step][i], values[step][i]);
                            }
                        }
                        sink.store_codes::<T, PACKS>(at[step][0], values[step], scales);
                    }
                }
                if steps_left <= STEPS as u32 || quantized.blocking == Blocking::SQUARE {
                    return;
                }
                steps_left -= STEPS as u32;
                first_pack += STEPS as u32 * step_packs;
                if !COSTLY {
                    loaded = Self::load(&producer, coords(first_pack, steps_left));
                }
            }
        }
    }

    /// Issues the loads of `STEPS` steps.
    ///
    /// # Safety
    /// The previous kernel has finished, and the producer's inputs have those of the packs that exist.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load<T: Element, P: Producer<T>>(
        producer: &P,
        at: [[PackCoord; PACKS]; STEPS],
    ) -> [[P::Loaded; PACKS]; STEPS] {
        let mut loaded = [[P::Loaded::zeroed(); PACKS]; STEPS];
        for step in 0..STEPS {
            for i in 0..PACKS {
                // SAFETY: the previous kernel has finished, and the inputs have this pack if it exists.
                loaded[step][i] = unsafe { producer.load(at[step][i]) };
            }
        }
        loaded
    }
}
