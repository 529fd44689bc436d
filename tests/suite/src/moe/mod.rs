//! Tests of the MoE finalize.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
