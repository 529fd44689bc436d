//! Tests of the MoE finalize.

mod bad_indices;
mod calls;
mod refusals;
mod values;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [calls::tests(), values::tests(), bad_indices::tests(), refusals::tests()].concat()
}
