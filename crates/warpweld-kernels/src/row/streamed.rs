//! The general walk: any length and alignment, by reading a row once for each value it needs.

use super::{Reducer, Rows, Sink, Source, Team, Walk, amax};
use crate::element::Element;
use crate::norm::sum_of_squares;

/// Holds one pack at a time. Nothing is stored before the last pass, so outputs may be inputs.
pub struct Streamed;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Squares,
    Amax,
    Store,
}

impl Walk for Streamed {
    const WHOLE_PACKS: bool = false;

    #[inline(always)]
    unsafe fn run<T: Element, S: Source<T>>(rows: &Rows, mut source: S, mut reducer: Reducer) {
        let (shape, team) = (&rows.shape, rows.shape.team());
        // SAFETY: the caller's duty. Every thread of a team goes through the same rows.
        unsafe {
            let scale = rows.quantized.load_scale();
            source.open();
            if S::PUBLISHES {
                team.for_rows_from(team.first_row, shape, |row| {
                    let mut pack = team.member;
                    while pack < shape.packs {
                        let at = shape.slot::<Self>(row, pack);
                        source.publish(at, source.fetch(at));
                        pack += team.members;
                    }
                });
                source.published();
            }
            let multiplier = rows.quantized.static_multiplier(scale);
            reducer.connect();
            team.for_rows_from(team.first_row, shape, |row| {
                passes(rows, &source, &mut reducer, team, row, multiplier);
            });
        }
    }
}

/// The passes share one loop, so that the kernel holds one copy of the source's code.
///
/// # Safety
/// As for [`Walk::run`], and the whole team is on this row.
#[inline(always)]
unsafe fn passes<T: Element>(
    rows: &Rows,
    source: &impl Source<T>,
    reducer: &mut Reducer,
    team: Team,
    row: u32,
    mut multiplier: f32,
) {
    let Rows { shape, epilogue, quantized, .. } = rows;
    let turns = shape.packs.div_ceil(team.members.max(1));
    let after_squares = if quantized.needs_amax() { Pass::Amax } else { Pass::Store };
    let mut pass = if epilogue.normalises() { Pass::Squares } else { after_squares };
    let (mut inverse_rms, mut largest) = (1.0, 0.0);
    // SAFETY: only this thread's slots are touched, and all threads reach each reduction.
    unsafe {
        loop {
            for turn in 0..turns {
                let mut squares = 0.0;
                if team.pack(turn) < shape.packs {
                    let at = shape.slot::<Streamed>(row, team.pack(turn));
                    let residual = epilogue.residual.load_if_given::<T>(at);
                    let z =
                        epilogue.add_residual::<T>(source.complete(at, source.fetch(at)), residual);
                    let mut y = z;
                    if pass != Pass::Squares && epilogue.normalises() {
                        y = epilogue.normalise::<T>(
                            at,
                            z,
                            inverse_rms,
                            epilogue.gamma.load::<T>(at),
                        );
                    }
                    match pass {
                        Pass::Squares => squares = sum_of_squares::<T>(z),
                        Pass::Amax => largest = amax::<T>(y, largest),
                        Pass::Store => {
                            epilogue.residual_out.store_if_given::<T>(at, z);
                            source.release(at);
                            rows.store::<T>(at, y, multiplier);
                        }
                    }
                }
                if pass == Pass::Squares {
                    reducer.add(team, turn, squares);
                }
            }
            match pass {
                Pass::Squares => {
                    inverse_rms = epilogue.inverse_rms(reducer.sum(team, turns));
                    pass = after_squares;
                }
                Pass::Amax => {
                    let largest = reducer.max(team, largest);
                    multiplier = quantized.row_multiplier::<T>(row, largest, team.member == 0);
                    pass = Pass::Store;
                }
                Pass::Store => return,
            }
        }
    }
}
