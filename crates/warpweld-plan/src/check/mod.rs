//! Proves that a plan finishes, has no race and computes its collective, on every schedule.
//!
//! One call is followed once for each of a few [`sizes`]. Every block carries what it knows to have
//! happened, so the order in which blocks are followed decides nothing. [`calls`] then derives, from
//! what each rank knows when it finishes, whether calls may follow one another.
//!
//! Those sizes give each pipeline one round. [`induction`] extends the proof to any number of rounds.
//! Where it cannot, [`rounds`] follows one size after another, and the plan is limited to those.

mod balance;
mod budget;
mod calls;
mod clock;
mod counter;
mod induction;
mod memory;
mod ports;
mod repair;
mod result;
mod rounds;
mod site;
mod sizes;
mod structure;
mod stuck;
mod trace;
mod value;
mod walk;

use std::fmt::{self, Display};

use self::budget::Budget;
use self::calls::{Calls, Needs};
use self::rounds::Rounds;
use self::sizes::{Size, Sizes};
use self::trace::Trace;
use crate::error::{Error, ErrorKind, Result};
use crate::program::Program;

/// A plan that [`check`] has passed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Checked {
    program: Program,
    added: Additions,
    limit: Option<SizeLimit>,
}

impl Checked {
    /// The plan with all that was added. Every index and run in it is in range, every rank has a
    /// block, and a plan that is not in place never stores to an input.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// What the plan lacked.
    pub fn added(&self) -> Additions {
        self.added
    }

    /// Why the program's sizes end before those that the plan gave, if they do.
    pub fn limit(&self) -> Option<&SizeLimit> {
        self.limit.as_ref()
    }
}

/// Where the proof of a plan ends, because it depends on how many rounds the pipelines take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SizeLimit {
    bytes: u64,
    /// What goes wrong just above. Without one, the checker ran out of work.
    fault: Option<Error>,
}

impl Display for SizeLimit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "messages over {} bytes are refused: ", self.bytes)?;
        match &self.fault {
            Some(fault) => fault.fmt(f),
            None => {
                f.write_str("its pipelines had to be checked size by size, and that has a limit")
            }
        }
    }
}

/// What the checker added to a plan to make it safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Additions {
    /// Some blocks first wait until a peer has begun the call.
    pub opening: bool,
    /// Some ranks wait, before they finish, until a peer has done with their buffers.
    pub closing: bool,
    /// Some blocks end by flushing a port channel.
    pub flush: bool,
    /// Ops that store both plain data and packets do so in two steps, the packets last.
    pub split: bool,
}

impl Additions {
    /// Whether the plan runs as it was written.
    pub fn is_empty(self) -> bool {
        self == Self::default()
    }
}

impl Display for Additions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let all = [
            (self.opening, "opening handshake"),
            (self.closing, "closing handshake"),
            (self.flush, "flush"),
            (self.split, "order between plain and packet stores"),
            (self.is_empty(), "nothing"),
        ];
        let names: Vec<_> = all.iter().filter(|(is_added, _)| *is_added).map(|x| x.1).collect();
        f.pad(&names.join(", "))
    }
}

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
        follow(program, size, &mut calls, budget)?;
        if !calls.are_buffers_safe() {
            break;
        }
    }
    Ok((calls.needs(program, budget)?, calls))
}

/// Checks one call of this size, and adds it to `calls`.
fn follow(program: &Program, size: Size, calls: &mut Calls, budget: &mut Budget) -> Result<()> {
    budget.release();
    let trace = Trace::unroll(program, size, budget)?;
    balance::validate(&trace)?;
    let call = walk::follow(&trace, budget)?;
    result::validate(&trace, &call.memory)?;
    calls.add(&trace, &call, budget)
}

fn holds_for_all_rounds(program: &Program, one_round: Size, budget: &mut Budget) -> Result<bool> {
    budget.release();
    let trace = Trace::unroll(program, one_round, budget)?;
    Ok(induction::holds(&trace, &walk::follow(&trace, budget)?.memory))
}

/// The ranks in a set that has one bit for each.
fn ranks_in(set: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |rank| set >> rank & 1 == 1)
}
