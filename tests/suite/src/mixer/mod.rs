//! Tests of the convolution and the gated norm.

mod conv;
mod gated_norm;
mod refusals;
mod untyped;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    [conv::tests(), gated_norm::tests(), refusals::tests(), untyped::tests()].concat()
}
