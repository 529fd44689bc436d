//! Compares warpweld with PyTorch and transformers: each formula once, and a layer of each model.

mod drafts;
mod formulas;
mod layers;
mod matrix;
mod vectors;

use crate::harness::Test;

pub fn tests() -> Vec<Test> {
    formulas::tests().into_iter().chain(layers::tests()).collect()
}
