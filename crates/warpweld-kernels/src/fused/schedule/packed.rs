//! The fast row schedule on one GPU: a CTA is packed with as many rows as fill its warps.
//!
//! A row has only the threads that it needs, from four on, so that narrow rows and odd widths leave few
//! lanes idle. Each *quad* of four lanes holds a *span* of neighbouring packs. With runs of 2 in 2 steps, a
//! span is 128 elements, and these lanes hold its packs:
//!
//! ```text
//! 0 0 1 1 2 2 3 3   0 0 1 1 2 2 3 3
//! ```
//!
//! A thread's packs are thus constant distances apart, and one address serves them all.

use core::array::from_fn;
use core::marker::PhantomData;

use bytemuck::Zeroable;
use warpweld_simt::global::DevPtr;
use warpweld_simt::math::max_magnitude_or_nan;
use warpweld_simt::{grid, hint, thread};

use crate::batch::Batch;
use crate::element::{Element, PACK};
use crate::fused::epilogue::steps::{StepSet, Steps};
use crate::fused::epilogue::{EpiloguePhases, Inputs, RowStats, Weights, Z};
use crate::fused::packing::{PackedRow, Packing, QUAD, across};
use crate::fused::params::RowParams;
use crate::fused::producer::Producer;
use crate::fused::shape::{RowGroup, Shape};
use crate::fused::sink::Sink;
use crate::matrix::{PackCoord, settled};
use crate::quant::{Blocking, Quantized};

/// The packs of an FP8 group.
const GROUP_PACKS: u32 = 16;

/// Each thread keeps `STEPS` runs of `RUN` neighbouring packs, and the kernel has the epilogue's steps `E`.
///
/// All packs are whole and aligned. `RUN` is 1 or 2. If it is 2, rows are made of whole runs, whose codes are
/// aligned. A kernel that can have FP8 groups holds at least 4 packs in each thread.
pub struct Packed<const RUN: usize, const STEPS: usize, E>(PhantomData<E>);

/// A schedule that packs rows into CTAs. It has no transport.
pub trait PackedSchedule {
    /// Waits for the previous kernel, and then computes and stores the rows of this CTA. Each entry of
    /// the batch moves the output's rows by a further `output_gap` bytes.
    ///
    /// # Safety
    /// The whole CTA calls this, with the threads and the shared memory of `packing`, which was made for the
    /// schedule's packs. Every operand has the shape in `rows`, and meets the conditions of the schedule's type.
    unsafe fn run<T: Element>(
        rows: &RowParams,
        batch: &Batch,
        output_gap: u64,
        packing: &Packing,
        producer: impl Producer<T>,
    );
}

/// Makes an array with `$value` for each of a thread's packs. It is a macro so that the indices are certain
/// to be constants, which keeps the arrays in registers.
macro_rules! for_packs {
    ($start:expr, |$step:ident, $i:ident| $value:expr) => {{
        let mut values = [[$start; RUN]; STEPS];
        for $step in 0..STEPS {
            for $i in 0..RUN {
                values[$step][$i] = $value;
            }
        }
        values
    }};
}

/// Runs `$body` for each of a thread's packs that exists. Those come first, and leaving at the first that
/// does not lets the compiler share their addresses.
macro_rules! for_existing_packs {
    ($at:expr, |$step:ident, $i:ident| $body:expr) => {
        for $step in 0..STEPS {
            if !$at[$step][0].exists {
                break;
            }
            for $i in 0..RUN {
                $body;
            }
        }
    };
}

/// A value for each of a thread's packs.
type Packs<V, const RUN: usize, const STEPS: usize> = [[V; RUN]; STEPS];

impl<const RUN: usize, const STEPS: usize, E: StepSet> PackedSchedule for Packed<RUN, STEPS, E> {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element>(
        rows: &RowParams,
        batch: &Batch,
        output_gap: u64,
        packing: &Packing,
        mut producer: impl Producer<T>,
    ) {
        let (shape, epilogue) = (&rows.shape, rows.epilogue.phases::<T, E>());
        let reduces = epilogue.has_norm() | epilogue.has_sandwich() | rows.quantized.needs_amax();
        // A thread with no valid row still takes part in its CTA's reductions, but none of its packs exist.
        let (row, mut is_valid) = (packing.row(shape), packing.row_in_grid() < shape.rows);
        let ((entry, row_in_entry), mut is_bad) = (batch.rows.split(row), false);
        // Dividing again is cheaper than two registers that live through the whole kernel.
        let place = || batch.rows.split(hint::opaque(row));
        // SAFETY: all loads follow the wait for the previous kernel. Each thread touches only its own packs,
        // and stores only those that exist, after it has loaded all. Every branch around a reduction or a
        // barrier is the same for the whole CTA.
        unsafe {
            let mut threads = PackedRow::new(packing, Self::PACKS, reduces);
            let first = (threads.thread / QUAD * Self::SPAN) + threads.thread % QUAD * RUN as u32;
            // The prefetches also keep the address arithmetic ahead of the wait. A long thread's kernel
            // serves only large calls. The halves of a span lie in different cache lines.
            for half in 0..if Self::IS_LONG { 0 } else { 2 } {
                let at = Self::coord(shape, row, first, half * Self::SPAN as usize / 2);
                let at = PackCoord { exists: at.exists & (shape.prefetches != 0), ..at };
                producer.prefetch(at);
                epilogue.prefetch_weights(at);
            }
            if row < packing.prefetching_rows {
                Self::prefetch(
                    shape,
                    row + packing.rows_ahead,
                    threads.thread,
                    (&producer, &epilogue),
                );
            }
            grid::follow_predecessor();
            if !batch.counts.is_null() {
                let count = batch.count(entry);
                (is_valid, is_bad) = (is_valid & (row_in_entry < count.rows), count.is_bad);
                if !threads.any(is_valid) {
                    return;
                }
            }
            let end = if is_valid { shape.packs } else { 0 };
            let at: Packs<PackCoord, RUN, STEPS> = from_fn(|step| {
                let run = step * RUN * QUAD as usize;
                let exists = first + (run as u32) < end;
                from_fn(|i| PackCoord { exists, ..Self::coord(shape, row, first, run + i) })
            });
            let loaded = for_packs!(Zeroable::zeroed(), |step, i| producer.load(at[step][i]));
            let load_weights = {
                #[cfg_attr(gpu, inline(always))]
                || for_packs!(Weights::zeroed(), |step, i| epilogue.load_weights(at[step][i]))
            };
            // A sandwich norm's weights need the registers first.
            let is_late = E::POSSIBLE.contains(Steps::SANDWICH);
            let mut weights =
                if is_late { [[Weights::zeroed(); RUN]; STEPS] } else { load_weights() };
            let quantized = &Self::with_groups_as_tiles(rows.quantized.for_row(row));
            let scales = quantized.load_scales();
            producer.open();

            let produce = {
                #[cfg_attr(gpu, inline(always))]
                || {
                    // Without a branch here, ptxas would put off some loads until it has computed the first packs.
                    if is_bad {
                        batch.report(place().0, place().1 == 0 && first == 0);
                        return [[T::round([f32::NAN; PACK]); RUN]; STEPS];
                    }
                    let mut x = [[T::Pack::zeroed(); RUN]; STEPS];
                    for step in 0..STEPS {
                        x[step] = producer.produce(loaded[step]);
                    }
                    x
                }
            };
            let z = Self::compute_z(&epilogue, &mut threads, at, produce);
            if is_late {
                weights = load_weights();
            }
            if E::POSSIBLE.contains(Steps::STORE_Z) && rows.epilogue.residual_out.is_given() {
                for_existing_packs!(at, |step, i| epilogue.store_z(at[step][i], z[step][i]));
            }
            let mut sink = Sink::new::<T>(&rows.output, quantized, scales);
            let stats = match epilogue.has_norm() {
                true => Self::stats(&epilogue, &mut threads, at, z),
                false => RowStats::new(),
            };
            let scales = || quantized.grid.entry_row(place().0, place().1);
            let output = || rows.output.of_entry(place().0, output_gap);
            // A long thread has no registers to spare, so it stores each part of `y` as soon as it can.
            let streams = Self::IS_LONG && !sink.needs_amax();
            let mut y = for_packs!(T::Pack::zeroed(), |step, i| epilogue.round_z(z[step][i]));
            // Leaving at the first pack that does not exist lets the compiler share the others' addresses.
            let may_leave =
                RUN == 2 && matches!(quantized.blocking, Blocking::NONE | Blocking::NVFP4);
            for step in 0..STEPS {
                if streams && may_leave && !at[step][0].exists {
                    return;
                }
                // Without this branch, ptxas starts all steps at once, and runs out of registers.
                if step.is_multiple_of(Self::BRANCH_STEPS) && at[step][0].exists {
                    for pack in 0..Self::BRANCH_STEPS * RUN {
                        let (step, i) = (step + pack / RUN, pack % RUN);
                        let exists = pack < RUN || at[step][i].exists;
                        let (at, z) = (PackCoord { exists, ..at[step][i] }, z[step][i].afresh());
                        if epilogue.has_norm() {
                            y[step][i] = epilogue.normalise(at, z, &stats, weights[step][i]);
                        }
                        if streams && rows.output.is_given() {
                            output().store::<T>(at, y[step][i]);
                        }
                    }
                }
                if streams {
                    Self::encode::<T>((&mut sink, quantized), at, y, step, scales());
                }
            }
            if streams {
                return;
            }
            if rows.output.is_given() {
                let output = output();
                for_existing_packs!(at, |step, i| output.store::<T>(at[step][i], y[step][i]));
            }
            let group = threads.group(row, is_valid);
            y = Self::reduce_y::<T>(&mut sink, (&mut threads, group), at, y);
            for step in 0..STEPS {
                if may_leave && !at[step][0].exists {
                    return;
                }
                Self::encode::<T>((&mut sink, quantized), at, y, step, scales());
            }
        }
    }
}

impl<const RUN: usize, const STEPS: usize, E: StepSet> Packed<RUN, STEPS, E> {
    const PACKS: u32 = (RUN * STEPS) as u32;
    const SPAN: u32 = QUAD * Self::PACKS;
    /// Whether a quad holds more than one FP8 group.
    const IS_LONG: bool = Self::SPAN > GROUP_PACKS;
    /// The steps that are normalised behind one branch. LayerNorm loads its weights there, and a trip to the
    /// cache for each single pack would show at decode sizes.
    const BRANCH_STEPS: usize =
        if RUN == 1 && !Self::IS_LONG && E::CERTAIN.contains(Steps::LAYER_NORM) { 2 } else { 1 };

    /// The coordinates of the pack that is `ahead` of a thread's `first`.
    #[cfg_attr(gpu, inline(always))]
    fn coord(shape: &Shape, row: u32, first: u32, ahead: usize) -> PackCoord {
        PackCoord { constant: ahead as u32, ..shape.coord(row, first + ahead as u32, true) }
    }

    /// Brings a later CTA's row into the L2 cache, so that memory stays busy while this SM computes. Each
    /// lane asks for whole sectors of two packs.
    ///
    /// # Safety
    /// The row exists, and `thread` is this thread's index in its own row.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn prefetch<T: Element>(
        shape: &Shape,
        row: u32,
        thread: u32,
        (producer, epilogue): (&impl Producer<T>, &EpiloguePhases<T, E>),
    ) {
        let first = thread / QUAD * Self::SPAN + thread % QUAD * 2;
        for sector in 0..RUN * STEPS / 2 {
            let at = Self::coord(shape, row, first, sector * 2 * QUAD as usize);
            // SAFETY: the inputs have every pack of the row that exists.
            unsafe {
                producer.prefetch(at);
                epilogue.prefetch_for_others(at);
            }
        }
    }

    /// The sink looks for an FP8 group in neighbouring lanes, but here a quad holds it. To the sink, it
    /// becomes a tile of one row, which also computes its scale once and not in each step.
    #[cfg_attr(gpu, inline(always))]
    fn with_groups_as_tiles(quantized: Quantized) -> Quantized {
        let is_group = quantized.blocking == Blocking::GROUP;
        debug_assert!(!is_group || Self::SPAN >= GROUP_PACKS);
        Quantized {
            blocking: if is_group { Blocking::SQUARE } else { quantized.blocking },
            ..quantized
        }
    }

    /// Issues the loads of the epilogue's inputs, and only then asks `produce` for `x`. Returns `z`.
    ///
    /// # Safety
    /// The whole CTA calls this after the previous kernel has finished, with its threads' own packs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn compute_z<T: Element>(
        epilogue: &EpiloguePhases<T, E>,
        threads: &mut PackedRow,
        at: Packs<PackCoord, RUN, STEPS>,
        produce: impl Fn() -> Packs<T::Pack, RUN, STEPS>,
    ) -> Packs<Z<T>, RUN, STEPS> {
        let further = Steps::BIAS.with(Steps::SANDWICH).with(Steps::BRANCH);
        // One branch costs less than a predicate on each load and each addition of a missing residual.
        if E::POSSIBLE.without(further) == E::POSSIBLE && !epilogue.has_inputs() {
            let x = produce();
            return for_packs!(Z::zeroed(), |step, i| {
                epilogue.compute_z(at[step][i], x[step][i], Inputs::zeroed())
            });
        }
        // SAFETY: every operand has the packs that exist, and the whole CTA takes the same branch.
        unsafe {
            let inputs = for_packs!(Inputs::zeroed(), |step, i| epilogue.load_inputs(at[step][i]));
            let weights =
                for_packs!(Weights::zeroed(), |step, i| epilogue.load_sandwich(at[step][i]));
            let mut s = produce();
            s = for_packs!(T::Pack::zeroed(), |step, i| {
                epilogue.add_bias(at[step][i], s[step][i], inputs[step][i])
            });
            if epilogue.has_sandwich() {
                let terms = for_packs!(0.0, |step, i| epilogue.sandwich_term(s[step][i]));
                let stats = epilogue.sandwich_stats(threads.sum(terms));
                for step in 0..STEPS {
                    if at[step][0].exists {
                        for i in 0..RUN {
                            let (at, own) = (at[step][i], settled::<T>(s[step][i]));
                            s[step][i] = epilogue.sandwich(at, own, &stats, weights[step][i]);
                        }
                    }
                }
            }
            for_packs!(Z::zeroed(), |step, i| {
                epilogue.compute_z(at[step][i], s[step][i], inputs[step][i])
            })
        }
    }

    /// Takes all sums that the norm needs.
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn stats<T: Element>(
        epilogue: &EpiloguePhases<T, E>,
        threads: &mut PackedRow,
        at: Packs<PackCoord, RUN, STEPS>,
        z: Packs<Z<T>, RUN, STEPS>,
    ) -> RowStats {
        let mut stats = RowStats::new();
        macro_rules! terms {
            ($z:expr) => {
                for_packs!(0.0, |step, i| epilogue.stats_term(&stats, at[step][i], $z[step][i]))
            };
        }
        let afresh = || for_packs!(Z::zeroed(), |step, i| z[step][i].afresh());
        // SAFETY: all rows agree on the need for a second sum, and they vote on each further one.
        unsafe {
            let (widened, mut squares) = (afresh(), 0.0);
            let first = terms!(widened);
            // The second sum then shares the first one's widening of `z`.
            if epilogue.sums_squares_second() {
                let terms = for_packs!(0.0, |step, i| epilogue.squares_term(widened[step][i]));
                squares = PackedRow::quad_sum(terms);
            }
            if epilogue.update_stats(&mut stats, threads.sum(first)) {
                let mut needs_another = !epilogue.sums_squares_second()
                    || epilogue.update_stats(&mut stats, threads.sum_quads(squares));
                while threads.any(needs_another) {
                    hint::no_unroll();
                    let z = afresh();
                    let total = threads.sum(terms!(z));
                    needs_another = epilogue.update_stats(&mut stats, total);
                }
            }
        }
        stats
    }

    /// Clamps `y`, and takes the row's sum and its largest magnitude, as far as the quantizer asks for those.
    ///
    /// # Safety
    /// The whole CTA calls this, with its threads' own packs. `group` has a leader only if its row is valid.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn reduce_y<T: Element>(
        sink: &mut Sink<'_>,
        (threads, group): (&mut PackedRow, RowGroup),
        at: Packs<PackCoord, RUN, STEPS>,
        mut y: Packs<T::Pack, RUN, STEPS>,
    ) -> Packs<T::Pack, RUN, STEPS> {
        let (row, larger) = (group.first_row, max_magnitude_or_nan);
        if sink.clamps() {
            y = for_packs!(T::Pack::zeroed(), |step, i| match at[step][i].exists {
                true => sink.clamp::<T>(at[step][i], y[step][i]),
                false => T::Pack::zeroed(),
            });
        }
        // SAFETY: the whole CTA takes the same branches, and only leaders store.
        unsafe {
            if sink.sums_rows() {
                let terms = for_packs!(0.0, |step, i| Sink::sum_term::<T>(y[step][i]));
                sink.store_sum(group, row, threads.sum(terms));
            }
            if sink.needs_amax() {
                let amax = Self::amax::<T>(sink, y, 0, STEPS);
                sink.set_row_scale::<T>(group, row, threads.fold(amax, larger));
            }
        }
        y
    }

    /// The largest magnitude in `count` steps from `first` on.
    #[cfg_attr(gpu, inline(always))]
    fn amax<T: Element>(
        sink: &Sink<'_>,
        y: Packs<T::Pack, RUN, STEPS>,
        first: usize,
        count: usize,
    ) -> f32 {
        let mut amax = sink.amax::<T, RUN>(y[first]);
        for step in 1..count {
            amax = max_magnitude_or_nan(amax, sink.amax::<T, RUN>(y[first + step]));
        }
        amax
    }

    /// Quantizes and stores the steps that are complete once `y` has the step `last`. The steps of an FP8
    /// group are complete only together. The scales of the row start at `scales`.
    ///
    /// # Safety
    /// The whole warp calls this for each step in turn, with its threads' own packs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn encode<T: Element>(
        (sink, quantized): (&mut Sink<'_>, &Quantized),
        at: Packs<PackCoord, RUN, STEPS>,
        y: Packs<T::Pack, RUN, STEPS>,
        last: usize,
        scales: DevPtr<u8>,
    ) {
        let is_group = quantized.blocking == Blocking::SQUARE;
        let group_steps = STEPS.min((GROUP_PACKS / QUAD) as usize / RUN);
        // SAFETY: the whole warp takes the same branches, and only leaders and packs that exist are stored.
        unsafe {
            if (Self::IS_LONG || RUN == 2) && !is_group {
                return sink.store_codes::<T, RUN>(at[last][0], y[last], scales);
            }
            if !(last + 1).is_multiple_of(group_steps) {
                return;
            }
            let first = last + 1 - group_steps;
            if is_group {
                let amax = Self::amax::<T>(sink, y, first, group_steps);
                let amax = across(0..QUAD.ilog2(), amax, max_magnitude_or_nan);
                let at = at[first][0];
                let leader = at.exists && thread::thread_idx_x().is_multiple_of(QUAD);
                sink.set_tile_scale(scales, at.pack / GROUP_PACKS, amax, leader);
            }
            for step in 0..group_steps {
                sink.store_codes::<T, RUN>(at[first + step][0], y[first + step], scales);
            }
        }
    }
}
