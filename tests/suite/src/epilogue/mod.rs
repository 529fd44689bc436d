//! Tests of the epilogue's steps, alone and after every all-reduce.

mod all_reduce;
mod alone;
mod builders;
mod case;
mod layer_norm;
mod placed;
mod refusals;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [alone::tests(), all_reduce::tests(), layer_norm::tests(), builders::tests(), refusals::tests()]
        .concat()
}
