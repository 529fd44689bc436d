//! Runs every check on one call of one message size.

use super::back_to_back::CallHistory;
use super::budget::Budget;
use super::sizes::Size;
use super::trace::Trace;
use super::{balance, execute, result};
use crate::error::Result;
use crate::program::Program;

/// Checks one call of this size, and records it in `calls`.
pub(super) fn check_size(
    program: &Program,
    size: Size,
    calls: &mut CallHistory,
    budget: &mut Budget,
) -> Result<()> {
    budget.release();
    let trace = Trace::unroll(program, size, budget)?;
    balance::validate(&trace)?;
    let call = execute::execute(&trace, budget)?;
    result::validate(&trace, &call.memory)?;
    calls.add(&trace, &call, budget)
}
