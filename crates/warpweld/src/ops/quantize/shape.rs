//! How the quantizers see a shape, and the limits that their kernels put on it.

use crate::error::Error;
use crate::tensor::product;

/// Kernels number rows, tiles and scales in 31 bits. The margin is for counts that they round up.
pub(super) const MAX_COUNT: usize = (1 << 31) - (1 << 25);
/// The most elements in a row.
pub(super) const MAX_COLUMNS: usize = 1 << 34;

/// The error for an argument that has more than [`MAX_COUNT`] of `what`.
pub(super) fn too_large(argument: &'static str, count: usize, what: &str) -> Error {
    Error::argument(argument, format!("has {count} {what}; the most is {MAX_COUNT}, so split it"))
}

/// Sees a tensor as a batch of matrices, and returns the numbers of entries, rows and columns.
pub(super) fn batched(shape: &[usize]) -> [usize; 3] {
    match *shape {
        [] => [1, 1, 1],
        [columns] => [1, 1, columns],
        [ref entries @ .., rows, columns] => [product(entries), rows, columns],
    }
}
