//! Tests of the convolution and the gated norm.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
