//! The fast row schedule: a row is read once, and stays in the registers of its row group.

use core::array::from_fn;

use bytemuck::Zeroable;
use warpweld_simt::{arch, grid, hint};

use super::RowSchedule;
use crate::element::Element;
use crate::fused::epilogue::{Inputs, RowStats, Weights};
use crate::fused::params::RowParams;
use crate::fused::producer::Producer;
use crate::fused::reduce::Reducer;
use crate::fused::shape::{RowGroup, Shape};
use crate::fused::sink::Sink;
use crate::fused::transport::{Local, Transport};
use crate::matrix::PackCoord;

/// Each thread keeps up to `PACKS` packs of a row. All packs must be whole and aligned, and the row group
/// must have enough threads to cover the row.
pub struct RegisterResident<const PACKS: usize>;

/// Runs `$body` for each of this thread's packs that exists. It is a macro so that the body is certain to
/// be inlined and `$i` to be a constant, which keeps the arrays in registers.
macro_rules! for_own_packs {
    ($shape:expr, $group:expr, $row:expr, |$i:ident, $at:pat_param| $body:expr) => {
        for $i in 0..PACKS {
            if $group.pack($i as u32) < $shape.packs {
                let $at = Self::coord($shape, $group, $row, $i);
                $body;
            }
        }
    };
}

/// This thread's operands for one row. Their loads may still be in flight.
struct Loaded<T: Element, P: Producer<T>, const PACKS: usize> {
    producer: [P::Loaded; PACKS],
    epilogue: [Inputs<T>; PACKS],
}

impl<const PACKS: usize> RowSchedule for RegisterResident<PACKS> {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, X: Transport<T>>(
        rows: &RowParams,
        mut producer: impl Producer<T>,
        mut transport: X,
        mut reducer: Reducer,
    ) {
        let (shape, group) = (&rows.shape, rows.shape.group());
        let mut row = group.first_row;
        // SAFETY: the whole grid is here, and there is a row for each group. All threads of a group go
        // through the same rows, and each thread touches only its own packs.
        unsafe {
            let mut loaded = Self::load(rows, &producer, group, row);
            let scales = rows.quantized.load_scales();
            producer.open();
            transport.open();
            if X::SENDS {
                let x = producer.produce(loaded.producer);
                for_own_packs!(shape, group, row, |i, at| transport.send(at, x[i]));
                group.for_rows_from(row + group.groups, shape, |row| {
                    for_own_packs!(shape, group, row, |i, at| {
                        transport.send(at, producer.produce([producer.load(at)])[0]);
                    });
                });
                // This is also a warp barrier, so it must come before any wait for data. Afterwards it
                // could keep the lane that polls a peer's tag behind lanes whose data never comes.
                reducer.wait_for_cluster();
                if !transport.finish_sending() {
                    return;
                }
            }
            let sink = rows.sink::<T>(scales);
            if !X::SENDS {
                reducer.wait_for_cluster();
            }
            loop {
                let group = if PACKS > 1 { group.not_hoisted(row) } else { group };
                let next = row + group.groups;
                if PACKS > 1
                    && arch::has_sm90()
                    && rows.epilogue.has_inputs()
                    && next < shape.rows
                    && shape.prefetches != 0
                {
                    for_own_packs!(shape, group, next, |_i, at| rows.epilogue.prefetch::<T>(at));
                }
                Self::finish(
                    rows,
                    (&producer, &transport, sink),
                    &mut reducer,
                    (group, row),
                    loaded,
                );
                row += group.groups;
                if row >= shape.rows {
                    break;
                }
                loaded = Self::load(rows, &producer, group, row);
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_one<T: Element>(
        rows: &RowParams,
        mut producer: impl Producer<T>,
        mut reducer: Reducer,
    ) {
        let group = rows.shape.group();
        let row = group.first_row;
        // SAFETY: the whole group is here, its row exists, and each thread touches only its own packs.
        unsafe {
            let loaded = Self::load(rows, &producer, group, row);
            producer.open();
            let sink = rows.sink::<T>(rows.quantized.load_scales());
            reducer.wait_for_cluster();
            Self::finish(rows, (&producer, &Local, sink), &mut reducer, (group, row), loaded);
        }
    }
}

impl<const PACKS: usize> RegisterResident<PACKS> {
    /// The coordinates of this thread's `i`th pack of a row.
    #[cfg_attr(gpu, inline(always))]
    fn coord(shape: &Shape, group: RowGroup, row: u32, i: usize) -> PackCoord {
        shape.coord(row, group.pack(i as u32), true)
    }

    /// Issues all loads of a row that need not wait for another rank.
    ///
    /// # Safety
    /// The conditions of [`RowSchedule::run`] hold, and the row exists.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load<T: Element, P: Producer<T>>(
        rows: &RowParams,
        producer: &P,
        group: RowGroup,
        row: u32,
    ) -> Loaded<T, P, PACKS> {
        let mut loaded = Loaded::<T, P, PACKS> {
            producer: [Zeroable::zeroed(); PACKS],
            epilogue: [Inputs::zeroed(); PACKS],
        };
        // SAFETY: the previous kernel has finished, and every operand has this row.
        unsafe {
            for i in 0..PACKS {
                let at = Self::coord(&rows.shape, group, row, i);
                loaded.producer[i] = producer.load(at);
                loaded.epilogue[i] = rows.epilogue.load_inputs(at);
            }
        }
        loaded
    }

    /// Takes a loaded row through the transport, the epilogue and the sink.
    ///
    /// # Safety
    /// The conditions of [`RowSchedule::run`] hold. The whole row group calls this for this row, once the
    /// producer and the transport are open and everything has been sent.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish<T: Element, P: Producer<T>, X: Transport<T>>(
        rows: &RowParams,
        (producer, transport, mut sink): (&P, &X, Sink<'_>),
        reducer: &mut Reducer,
        (group, row): (RowGroup, u32),
        loaded: Loaded<T, P, PACKS>,
    ) {
        let (RowParams { shape, epilogue, quantized, .. }, steps) = (rows, PACKS as u32);
        let Loaded { producer: x, epilogue: inputs } = loaded;
        let at = from_fn(|i| Self::coord(shape, group, row, i));
        let mut weights = [Weights::zeroed(); PACKS];
        // SAFETY: each thread touches only its own packs, and stores only those that exist. Every branch
        // around a reduction or a barrier is the same for the whole group.
        unsafe {
            // These packs hold `s`, then `z`, and then `y`.
            let mut values = transport.receive(at, producer.produce(x));
            let is_last = row + group.groups >= shape.rows;
            if X::SENDS && (is_last || row == group.first_row) {
                transport.confirm();
                // If PDL released the next kernel any sooner, its CTAs could take the SMs that a rank on
                // the same GPU, or a second group, needs while this kernel still waits for that rank.
                // The opaque test keeps LLVM from making a second copy of `confirm`.
                if hint::opaque(is_last.into()) != 0 {
                    grid::launch_dependents();
                }
            }

            let mut stats = RowStats::new();
            for i in 0..PACKS {
                values[i] = epilogue.compute_z(transport.or_nan(values[i]), inputs[i]);
                if epilogue.normalises() {
                    reducer.add(
                        group,
                        i as u32,
                        epilogue.stats_term::<T>(&stats, at[i], values[i]),
                    );
                }
            }
            // These accesses overlap with the exchange of the partial sums.
            for_own_packs!(shape, group, row, |i, at| {
                epilogue.store_z::<T>(at, values[i]);
                transport.release(at);
                weights[i] = epilogue.load_weights::<T>(at);
            });
            if epilogue.normalises() {
                while epilogue.update_stats(&mut stats, reducer.sum(group, steps)) {
                    for i in 0..PACKS {
                        let term = epilogue.stats_term::<T>(&stats, at[i], values[i]);
                        reducer.add(group, i as u32, term);
                    }
                }
                for_own_packs!(shape, group, row, |i, at| {
                    values[i] = epilogue.normalise(at, values[i], &stats, weights[i]);
                });
            }
            for_own_packs!(shape, group, row, |i, at| {
                values[i] = epilogue.compute_y::<T>(at, values[i]);
                sink.store_output::<T>(at, values[i]);
            });
            transport.broadcast(at, values);

            if sink.clamps() {
                for_own_packs!(shape, group, row, |i, at| values[i] =
                    sink.clamp::<T>(at, values[i]));
            }
            if sink.sums_rows() {
                for i in 0..PACKS {
                    reducer.add(group, i as u32, Sink::sum_term::<T>(values[i]));
                }
                sink.store_sum(group, row, reducer.sum(group, steps));
            }
            if sink.needs_amax() {
                let amax = reducer.max(group, sink.amax::<T, PACKS>(values));
                sink.set_row_scale::<T>(group, row, amax);
            }
            let scales = quantized.grid.row(row);
            for i in 0..PACKS {
                let at = Self::coord(shape, group, row, i);
                if sink.takes_pack(shape, at) {
                    sink.store_codes::<T, 1>(at, [values[i]], scales);
                }
            }
        }
    }
}
