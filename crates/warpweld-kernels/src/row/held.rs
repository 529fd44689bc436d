//! The fast walk: a row is read once and stays in the team's registers.

use bytemuck::Zeroable;
use warpweld_simt::{arch, grid};

use super::{Reducer, RowGroup, RowParams, RowSchedule, Source};
use crate::element::Element;
use crate::norm::sum_of_squares;
use crate::quant::{Factors, sum_of_values};

/// Each thread holds up to `PACKS` whole, aligned packs, and the team covers the row.
pub struct RegisterResident<const PACKS: usize>;

/// Runs `$body` for each pack of a row that this thread holds. It is a macro so that the body is
/// certain to be inlined and `$i` to be a constant, which keeps the arrays in registers.
macro_rules! for_held {
    ($shape:expr, $group:expr, $row:expr, |$i:ident, $at:pat_param| $body:expr) => {
        for $i in 0..PACKS {
            let pack = $group.pack($i as u32);
            if pack < $shape.packs {
                let $at = $shape.slot::<Self>($row, pack);
                $body;
            }
        }
    };
}

/// A row's operands, perhaps still on their way.
struct Fetched<T: Element, const PACKS: usize> {
    source: [T::Pack; PACKS],
    residual: [T::Pack; PACKS],
}

impl<const PACKS: usize> RowSchedule for RegisterResident<PACKS> {
    const WHOLE_PACKS: bool = true;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, S: Source<T>>(rows: &RowParams, mut source: S, mut reducer: Reducer) {
        let (shape, group) = (&rows.shape, rows.shape.group());
        let mut row = group.first_row;
        // SAFETY: the caller's duty. Every thread of a team goes through the same rows.
        unsafe {
            let mut fetched = Self::fetch(rows, &source, group, row);
            let loaded = rows.quantized.load();
            source.open();
            if S::PUBLISHES {
                for_held!(shape, group, row, |i, at| source.publish(at, fetched.source[i]));
                group.for_rows_from(row + group.groups, shape, |row| {
                    for_held!(shape, group, row, |i, at| source.publish(at, source.fetch(at)));
                });
                // This is also a warp barrier. After a wait for data, it could keep the lane that
                // watches a peer's tag behind lanes whose data never comes.
                reducer.connect();
                if !source.published() {
                    return;
                }
            }
            let factors = rows.quantized.factors::<T>(loaded);
            if !S::PUBLISHES {
                reducer.connect();
            }
            loop {
                let group = if PACKS > 1 { group.anew(row) } else { group };
                let (residual, next) = (rows.epilogue.residual, row + group.groups);
                if PACKS > 1
                    && arch::has_sm90()
                    && residual.is_given()
                    && next < shape.rows
                    && shape.prefetches != 0
                {
                    for_held!(shape, group, next, |_i, at| residual
                        .address::<T>(at)
                        .cast::<u16>()
                        .prefetch());
                }
                Self::finish(rows, &source, &mut reducer, (group, row), fetched, factors);
                row += group.groups;
                if row >= shape.rows {
                    break;
                }
                fetched = Self::fetch(rows, &source, group, row);
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_one<T: Element, S: Source<T>>(rows: &RowParams, source: S, mut reducer: Reducer) {
        let group = rows.shape.group();
        // SAFETY: the caller's duty.
        unsafe {
            let fetched = Self::fetch(rows, &source, group, group.first_row);
            let factors = rows.quantized.factors::<T>(rows.quantized.load());
            reducer.connect();
            Self::finish(rows, &source, &mut reducer, (group, group.first_row), fetched, factors);
        }
    }
}

impl<const PACKS: usize> RegisterResident<PACKS> {
    /// # Safety
    /// As for [`RowSchedule::run`], and the row exists.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch<T: Element>(
        rows: &RowParams,
        source: &impl Source<T>,
        group: RowGroup,
        row: u32,
    ) -> Fetched<T, PACKS> {
        let zeros = [T::Pack::zeroed(); PACKS];
        let mut fetched = Fetched::<T, PACKS> { source: zeros, residual: zeros };
        // SAFETY: only this thread's slots are read.
        unsafe {
            for i in 0..PACKS {
                let at = rows.shape.slot::<Self>(row, group.pack(i as u32));
                fetched.source[i] = source.fetch(at);
                fetched.residual[i] = rows.epilogue.residual.load_if_given::<T>(at);
            }
        }
        fetched
    }

    /// # Safety
    /// As for [`RowSchedule::run`], and the whole team is on this row.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn finish<T: Element, S: Source<T>>(
        rows: &RowParams,
        source: &S,
        reducer: &mut Reducer,
        (group, row): (RowGroup, u32),
        fetched: Fetched<T, PACKS>,
        mut factors: Factors,
    ) {
        let RowParams { shape, epilogue, plain, quantized } = rows;
        let Fetched { source: mut values, residual } = fetched;
        let slots = core::array::from_fn(|i| shape.slot::<Self>(row, group.pack(i as u32)));
        let mut gamma = [T::Pack::zeroed(); PACKS];
        // SAFETY: only this thread's slots are touched, and all threads reach each reduction.
        unsafe {
            values = source.complete_all(slots, values);
            let is_last = row + group.groups >= shape.rows;
            if S::PUBLISHES && (is_last || row == group.first_row) {
                source.confirm();
                // Any sooner, and the next kernel's blocks could take the room of a peer that shares
                // the GPU, or of a second group, while this one still waits for it.
                if is_last {
                    grid::launch_dependents();
                }
            }
            for i in 0..PACKS {
                values[i] = epilogue.add_residual::<T>(source.or_nan(values[i]), residual[i]);
                if epilogue.normalises() {
                    reducer.add(group, i as u32, sum_of_squares::<T>(values[i]));
                }
            }
            // These go out while the team's partial sums are on their way.
            for_held!(shape, group, row, |i, at| {
                epilogue.residual_out.store_if_given::<T>(at, values[i]);
                source.release(at);
                gamma[i] = epilogue.gamma.load_if_given::<T>(at);
            });
            if epilogue.normalises() {
                let inverse_rms = epilogue.inverse_rms(reducer.sum(group, PACKS as u32));
                for_held!(shape, group, row, |i, at| {
                    values[i] = epilogue.normalise::<T>(at, values[i], inverse_rms, gamma[i]);
                });
            }
            for_held!(shape, group, row, |i, at| plain.store_if_given::<T>(at, values[i]));
            source.share(slots, values);
            if quantized.limits() {
                for_held!(shape, group, row, |i, at| values[i] = factors.limit::<T>(at, values[i]));
            }
            if quantized.sums_rows() {
                for i in 0..PACKS {
                    reducer.add(group, i as u32, sum_of_values::<T>(values[i]));
                }
                quantized.store_sum(row, reducer.sum(group, PACKS as u32), group.member == 0);
            }
            if quantized.needs_amax() {
                let largest = reducer.max(group, quantized.amax::<T, PACKS>(values));
                factors.multiplier = quantized.row_multiplier::<T>(row, largest, group.member == 0);
            }
            let scales = quantized.grid.row(row);
            for i in 0..PACKS {
                let at = shape.slot::<Self>(row, group.pack(i as u32));
                if rows.quantizes(at) {
                    quantized.store::<T, 1>(at, [values[i]], &factors, scales);
                }
            }
        }
    }
}
