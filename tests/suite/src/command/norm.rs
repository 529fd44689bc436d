//! Tests of the command.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
