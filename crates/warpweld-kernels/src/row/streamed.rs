//! The general walk: any length and alignment, by reading a row once for each value it needs.

use bytemuck::Zeroable;
use warpweld_simt::math::max_magnitude_or_nan;

use super::{Reducer, RowGroup, RowParams, RowSchedule, Source};
use crate::element::Element;
use crate::norm::sum_of_squares;
use crate::quant::{Factors, sum_of_values};

/// Holds one pack at a time. Nothing is stored before the last pass, so outputs may be inputs.
pub struct MultiPass;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Squares,
    Amax,
    Store,
}

impl RowSchedule for MultiPass {
    const WHOLE_PACKS: bool = false;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Element, S: Source<T>>(rows: &RowParams, mut source: S, mut reducer: Reducer) {
        let (shape, group) = (&rows.shape, rows.shape.group());
        // SAFETY: the caller's duty. Every thread of a team goes through the same rows.
        unsafe {
            let loaded = rows.quantized.load();
            source.open();
            if S::PUBLISHES {
                group.for_rows_from(group.first_row, shape, |row| {
                    let mut pack = group.member;
                    while pack < shape.packs {
                        let at = shape.slot::<Self>(row, pack);
                        source.publish(at, source.fetch(at));
                        pack += group.members;
                    }
                });
                if !source.published() {
                    return;
                }
                source.confirm();
            }
            let factors = rows.quantized.factors::<T>(loaded);
            reducer.connect();
            group.for_rows_from(group.first_row, shape, |row| {
                passes(rows, &source, &mut reducer, group, row, factors);
            });
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run_one<T: Element, S: Source<T>>(rows: &RowParams, source: S, mut reducer: Reducer) {
        let group = rows.shape.group();
        // SAFETY: the caller's duty.
        unsafe {
            let factors = rows.quantized.factors::<T>(rows.quantized.load());
            reducer.connect();
            passes(rows, &source, &mut reducer, group, group.first_row, factors);
        }
    }
}

/// The passes share one loop, so that the kernel holds one copy of the source's code.
///
/// # Safety
/// As for [`RowSchedule::run`], and the whole team is on this row.
#[cfg_attr(gpu, inline(always))]
unsafe fn passes<T: Element>(
    rows: &RowParams,
    source: &impl Source<T>,
    reducer: &mut Reducer,
    group: RowGroup,
    row: u32,
    mut factors: Factors,
) {
    let RowParams { shape, epilogue, plain, quantized } = rows;
    let turns = shape.packs.div_ceil(group.members.max(1));
    let after_squares = if quantized.needs_amax() { Pass::Amax } else { Pass::Store };
    let mut pass = if epilogue.normalises() { Pass::Squares } else { after_squares };
    let (mut inverse_rms, mut largest) = (1.0, 0.0f32);
    // SAFETY: only this thread's slots are touched, and all threads reach each reduction.
    unsafe {
        loop {
            for turn in 0..turns {
                let at = shape.slot::<MultiPass>(row, group.pack(turn));
                let mut y = T::Pack::zeroed();
                if at.exists {
                    let residual = epilogue.residual.load_if_given::<T>(at);
                    let [s] = source.complete_all([at], [source.fetch(at)]);
                    let z = epilogue.add_residual::<T>(source.or_nan(s), residual);
                    y = z;
                    if pass != Pass::Squares && epilogue.normalises() {
                        let gamma = epilogue.gamma.load::<T>(at);
                        y = epilogue.normalise::<T>(at, z, inverse_rms, gamma);
                    }
                    if pass == Pass::Store {
                        epilogue.residual_out.store_if_given::<T>(at, z);
                        source.release(at);
                        plain.store_if_given::<T>(at, y);
                        source.share([at], [y]);
                    }
                    if pass != Pass::Squares && quantized.limits() {
                        y = factors.limit::<T>(at, y);
                    }
                }
                match pass {
                    Pass::Squares => reducer.add(group, turn, sum_of_squares::<T>(y)),
                    Pass::Amax => {
                        largest = max_magnitude_or_nan(largest, quantized.amax::<T, 1>([y]));
                        if quantized.sums_rows() {
                            reducer.add(group, turn, sum_of_values::<T>(y));
                        }
                    }
                    Pass::Store if rows.quantizes(at) => {
                        quantized.store::<T, 1>(at, [y], &factors, quantized.grid.row(row));
                    }
                    Pass::Store => {}
                }
            }
            match pass {
                Pass::Squares => {
                    inverse_rms = epilogue.inverse_rms(reducer.sum(group, turns));
                    pass = after_squares;
                }
                Pass::Amax => {
                    let leader = group.member == 0;
                    if quantized.sums_rows() {
                        quantized.store_sum(row, reducer.sum(group, turns), leader);
                    }
                    let largest = reducer.max(group, largest);
                    factors.multiplier = quantized.row_multiplier::<T>(row, largest, leader);
                    pass = Pass::Store;
                }
                Pass::Store => return,
            }
        }
    }
}
