//! Tests of the norms on one GPU.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
