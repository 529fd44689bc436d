//! Tests of the all-reduce, what is fused with it, and the other collectives.

mod call;
pub mod costs;
mod endurance;
mod launch;
mod multicast;
mod pieces;
mod planted;
mod refusals;
mod script;
mod sequences;
mod shapes;
pub mod stalls;
mod steps;
mod values;

pub use script::works;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [
        values::tests,
        shapes::tests,
        pieces::tests,
        sequences::tests,
        endurance::tests,
        multicast::tests,
        planted::tests,
        refusals::tests,
        stalls::tests,
        costs::tests,
    ]
    .iter()
    .flat_map(|tests| tests())
    .collect()
}
