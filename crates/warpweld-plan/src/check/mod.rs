//! Proves that a plan finishes, has no race and computes its collective, on every schedule.
//!
//! One call is followed once for each of a few [`sizes`]. Every block carries what it knows to have
//! happened, so the order in which blocks are followed decides nothing. [`calls`] then derives, from
//! what each rank knows when it finishes, whether calls may follow one another.
//!
//! Those sizes give each pipeline one round. [`induction`] extends the proof to any number of rounds.
//! Where it cannot, [`rounds`] follows one size after another, and the plan is limited to those.

mod back_to_back;
mod balance;
mod budget;
mod clock;
mod counter;
mod deadlock;
mod execute;
mod induction;
mod location;
mod memory;
mod one_size;
mod ports;
mod repair;
mod result;
mod rounds;
mod sizes;
mod structure;
mod trace;
mod value;
mod verdict;

use self::back_to_back::{Calls, Needs};
use self::budget::Budget;
use self::one_size::check_size;
use self::rounds::Rounds;
use self::sizes::{Size, Sizes};
use self::trace::Trace;
pub use self::verdict::{Additions, Checked, SizeLimit};
use crate::error::{Error, ErrorKind, Result};
use crate::program::Program;

/// Checks a plan, and adds the handshakes and flushes that it needs to run back to back. Its sizes are
/// narrowed to those that were proved.
///
/// # Errors
/// The first finding, with its rank, block and op.
pub fn check(mut program: Program) -> std::result::Result<Checked, Error> {
    for rank in program.ranks.iter_mut().filter(|rank| rank.blocks.is_empty()) {
        rank.blocks.push(Vec::new());
    }
    let mut added = Additions::default();
    let mut budget = Budget::default();
    // Every pass that does not end the loop adds something, and spends from the budget.
    loop {
        structure::validate(&program)?;
        match examine(&program, &mut budget) {
            Ok((needs, limit)) if needs.is_empty() => {
                if let Some(limit) = &limit {
                    program.sizes = *program.sizes.start()..=limit.bytes;
                }
                return Ok(Checked { program, added, limit });
            }
            Ok((needs, _)) => repair::meet(&mut program, needs, &mut added),
            Err(race) if race.kind() == ErrorKind::Race && repair::split_stores(&mut program) => {
                added.split = true;
            }
            Err(finding) => return Err(finding),
        }
    }
}

fn examine(program: &Program, budget: &mut Budget) -> Result<(Needs, Option<SizeLimit>)> {
    let sizes = sizes::of_one_round(program);
    let (needs, mut calls) = examine_one_round(program, &sizes, budget)?;
    let Some(rounds) = Rounds::of(program).filter(|_| needs.is_empty()) else {
        return Ok((needs, None));
    };
    if holds_for_all_rounds(program, sizes.exact, budget)? {
        return Ok((needs, None));
    }
    let limit = rounds.sweep(!sizes.smaller.is_empty(), &mut calls, budget)?;
    Ok((calls.needs(program, budget)?, limit))
}

fn examine_one_round(
    program: &Program,
    Sizes { exact, smaller }: &Sizes,
    budget: &mut Budget,
) -> Result<(Needs, Calls)> {
    // What passes with caution passes at every smaller size, and most plans do.
    if !smaller.is_empty()
        && let Ok((needs, calls)) = examine_at(program, &[exact.cautious()], budget)
        && needs.is_empty()
    {
        return Ok((needs, calls));
    }
    examine_at(program, &[&[*exact], &smaller[..]].concat(), budget)
}

/// Stops at the first size that leaves a buffer unsafe, as the plan that is mended is examined afresh.
fn examine_at(program: &Program, sizes: &[Size], budget: &mut Budget) -> Result<(Needs, Calls)> {
    let mut calls = Calls::new();
    for &size in sizes {
        check_size(program, size, &mut calls, budget)?;
        if !calls.are_buffers_safe() {
            break;
        }
    }
    Ok((calls.needs(program, budget)?, calls))
}

fn holds_for_all_rounds(program: &Program, one_round: Size, budget: &mut Budget) -> Result<bool> {
    budget.release();
    let trace = Trace::unroll(program, one_round, budget)?;
    Ok(induction::holds(&trace, &execute::execute(&trace, budget)?.memory))
}
