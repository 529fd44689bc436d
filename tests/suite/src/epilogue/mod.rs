//! Tests of the epilogue.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
