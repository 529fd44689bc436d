//! Proves that a plan finishes, has no race and computes its collective, on every schedule.
//!
//! One call is followed once for each of a few [`sizes`]. Every block carries what it knows to have
//! happened, so the order in which blocks are followed decides nothing. [`calls`] then derives, from
//! what each rank knows when it finishes, whether calls may follow one another.

mod balance;
mod budget;
mod calls;
mod clock;
mod counter;
mod memory;
mod ports;
mod repair;
mod result;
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
use self::sizes::{Size, Sizes};
use self::trace::Trace;
use crate::error::{Error, ErrorKind, Result};
use crate::program::Program;

/// A plan that [`check`] has passed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Checked {
    program: Program,
    added: Additions,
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

/// Checks a plan, and adds the handshakes and flushes that it needs to run back to back.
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
            Ok(needs) if needs.is_empty() => return Ok(Checked { program, added }),
            Ok(needs) => repair::meet(&mut program, needs, &mut added),
            Err(race) if race.kind() == ErrorKind::Race && repair::split_stores(&mut program) => {
                added.split = true;
            }
            Err(finding) => return Err(finding),
        }
    }
}

fn examine(program: &Program, budget: &mut Budget) -> Result<Needs> {
    let Sizes { exact, smaller, rounds } = sizes::to_check(program)?;
    // What passes with caution passes at every smaller size, and most plans do.
    if !smaller.is_empty() {
        let sizes = [&[exact.cautious()], &rounds[..]].concat();
        if examine_at(program, &sizes, budget).is_ok_and(|needs| needs.is_empty()) {
            return Ok(Needs::default());
        }
    }
    examine_at(program, &[vec![exact], rounds, smaller].concat(), budget)
}

/// Stops at the first size that leaves a buffer unsafe, as the plan that is mended is examined afresh.
fn examine_at(program: &Program, sizes: &[Size], budget: &mut Budget) -> Result<Needs> {
    let mut calls = Calls::new();
    for &size in sizes {
        budget.release();
        let trace = Trace::unroll(program, size, budget)?;
        balance::validate(&trace)?;
        let call = walk::follow(&trace, budget)?;
        result::validate(&trace, &call.memory)?;
        calls.add(&trace, &call, budget)?;
        if !calls.are_buffers_safe() {
            break;
        }
    }
    calls.into_needs(program, budget)
}

/// The ranks in a set that has one bit for each.
fn ranks_in(set: u64) -> impl Iterator<Item = u32> {
    (0..u64::BITS).filter(move |rank| set >> rank & 1 == 1)
}
