//! Tests of the norms on one GPU: their kernels, heads and row counts. The steps are tested in `epilogue`.

mod case;
mod heads;
mod placed;
mod refusals;
mod row_counts;
mod widths;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [widths::tests(), heads::tests(), row_counts::tests(), refusals::tests()].concat()
}
