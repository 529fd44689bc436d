//! Loads, checks and builds small plans that are written for these tests.

mod builder;
mod calls;
mod files;
mod mutants;
mod notation;
mod ops;
mod order;
mod pipelines;
mod random;
mod rules;
#[path = "../support/mod.rs"]
mod support;

use serde_json::Value;
use warpweld_plan::{Additions, Checked, Error, ErrorKind};

fn verdict(plan: &Value) -> Result<Checked, Error> {
    support::load_and_check(plan.to_string().as_bytes())
}

/// Asserts that the plan passes the checker and computes its result. Returns what the checker
/// added.
#[track_caller]
fn passes(plan: &Value) -> Additions {
    computes_result(verdict(plan))
}

#[track_caller]
fn computes_result(verdict: Result<Checked, Error>) -> Additions {
    let checked = verdict.unwrap();
    assert_eq!(support::interpreter::find_fault(checked.program(), 8), None);
    checked.added()
}

#[track_caller]
fn refused(plan: &Value, kind: ErrorKind, words: &str) {
    fails(verdict(plan), kind, words);
}

#[track_caller]
fn fails(verdict: Result<Checked, Error>, kind: ErrorKind, words: &str) {
    let error = verdict.map(|checked| checked.added()).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Returns the plan with the field at a JSON pointer set, whether or not the field existed.
fn with(plan: &Value, pointer: &str, value: impl Into<Value>) -> Value {
    let mut plan = plan.clone();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    let parent = plan.pointer_mut(parent).unwrap();
    match key.parse::<usize>() {
        Ok(index) => parent[index] = value.into(),
        Err(_) => parent[key] = value.into(),
    }
    plan
}
