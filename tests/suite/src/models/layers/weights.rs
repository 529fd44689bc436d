//! Generates a model's weights from their names in transformers, as xtask/vectors/layers.py does.

use crate::models::matrix::Matrix;

pub const HIDDEN: usize = 128;

/// Returns values from -1 to 1 in steps of 1/128, which bf16 holds exactly.
pub fn generated(name: &str, [rows, columns]: [usize; 2]) -> Matrix {
    let mut state = 0u64;
    let mut next = |byte: u8| {
        state = state.wrapping_add(byte.into()).wrapping_mul(6_364_136_223_846_793_005);
        state = state.wrapping_add(1_442_695_040_888_963_407);
        (state >> 56) as f32 / 128.0 - 1.0
    };
    name.bytes().for_each(|byte| _ = next(byte));
    Matrix { values: (0..rows * columns).map(|_| next(0)).collect(), columns }
}

/// A norm's weight or a bias, as a column, so that a rank can take its rows.
pub fn vector(name: &str, len: usize) -> Matrix {
    generated(name, [len, 1])
}

/// The weights of a matrix product, which are smaller, so that its result is of the size of its input.
pub fn product(name: &str, shape: [usize; 2]) -> Matrix {
    let weights = generated(name, shape);
    Matrix::from_fn(shape, |row, column| weights.row(row)[column] / 8.0)
}

/// The weights of `module.name`, which is an `nn.Linear`.
pub fn linear(module: &str, name: &str, shape: [usize; 2]) -> Matrix {
    product(&format!("{module}.{name}.weight"), shape)
}
