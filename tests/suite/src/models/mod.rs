//! Tests of the models.

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
