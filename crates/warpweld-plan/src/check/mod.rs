//! Proves that, on every schedule, a plan finishes, has no race and computes its collective.
//!
//! The checker [executes](execute) one call symbolically for each of a few [`sizes`]. Every block
//! carries a vector clock, so the verdict does not depend on the order in which blocks are
//! executed. From each rank's final clock, [`back_to_back`] then derives whether calls may follow
//! one another, and [`repair`] adds what is missing.
//!
//! At those sizes each pipeline has one round. [`induction`] extends the proof to any number of
//! rounds. Where it does not apply, [`rounds`] checks one size after another, and the plan is
//! limited to the sizes that passed.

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

use self::back_to_back::{CallHistory, MissingSync};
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
/// Returns the first fault that is found, with its rank, block and op.
pub fn check(mut program: Program) -> std::result::Result<Checked, Error> {
    for rank in program.ranks.iter_mut().filter(|rank| rank.blocks.is_empty()) {
        rank.blocks.push(Vec::new());
    }
    let mut added = Additions::default();
    let mut budget = Budget::default();
    // Every pass that does not end the loop adds something, and spends from the budget.
    loop {
        structure::validate(&program)?;
        match check_once(&program, &mut budget) {
            Ok((needs, limit)) if needs.is_empty() => {
                if let Some(limit) = &limit {
                    program.sizes = *program.sizes.start()..=limit.bytes;
                }
                return Ok(Checked { program, added, limit });
            }
            Ok((needs, _)) => repair::add_missing_sync(&mut program, needs, &mut added),
            Err(race) if race.kind() == ErrorKind::Race && repair::split_stores(&mut program) => {
                added.split = true;
            }
            Err(fault) => return Err(fault),
        }
    }
}

/// Checks the plan as it stands. Returns the synchronisation that it lacks, and the limit on its
/// sizes if there is one.
fn check_once(program: &Program, budget: &mut Budget) -> Result<(MissingSync, Option<SizeLimit>)> {
    let sizes = sizes::of_one_round(program);
    let (needs, mut calls) = check_one_round(program, &sizes, budget)?;
    let Some(rounds) = Rounds::of(program).filter(|_| needs.is_empty()) else {
        return Ok((needs, None));
    };
    if holds_for_all_rounds(program, sizes.exact, budget)? {
        return Ok((needs, None));
    }
    let limit = rounds.sweep(!sizes.smaller.is_empty(), &mut calls, budget)?;
    Ok((calls.needs(program, budget)?, limit))
}

fn check_one_round(
    program: &Program,
    Sizes { exact, smaller }: &Sizes,
    budget: &mut Budget,
) -> Result<(MissingSync, CallHistory)> {
    // A plan that passes the conservative check passes at every smaller size, and most plans do.
    if !smaller.is_empty()
        && let Ok((needs, calls)) = check_sizes(program, &[exact.conservative()], budget)
        && needs.is_empty()
    {
        return Ok((needs, calls));
    }
    check_sizes(program, &[&[*exact], &smaller[..]].concat(), budget)
}

/// Stops at the first size that leaves a buffer unsafe, because the repaired plan is checked again
/// from the start.
fn check_sizes(
    program: &Program,
    sizes: &[Size],
    budget: &mut Budget,
) -> Result<(MissingSync, CallHistory)> {
    let mut calls = CallHistory::new();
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
