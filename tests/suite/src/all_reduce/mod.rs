//! Tests of the all-reduce and what is fused with it.

mod call;
pub mod costs;
mod refusals;
mod script;
mod sequences;
mod shapes;
pub mod stalls;
mod values;

pub use script::works;

use warpweld::Algorithm;

use crate::harness::Test;

const ALGORITHMS: [Algorithm; 2] = [Algorithm::LamportOneShot, Algorithm::TwoShot];

pub fn tests() -> Vec<Test> {
    [values::tests, shapes::tests, sequences::tests, refusals::tests, stalls::tests, costs::tests]
        .iter()
        .flat_map(|tests| tests())
        .collect()
}
