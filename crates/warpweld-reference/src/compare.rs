//! Comparisons that say where two tensors first differ.

use crate::Storage;

/// Compares bit for bit, except that any NaN equals any other NaN.
pub fn same_floats<T: Storage>(name: &str, got: &[T], expected: &[T]) -> Result<(), String> {
    all(name, got, expected, |a, b| a.bits() == b.bits() || (a.is_nan() && b.is_nan()))
}

/// Compares byte for byte.
pub fn same_bytes(name: &str, got: &[u8], expected: &[u8]) -> Result<(), String> {
    all(name, got, expected, |a, b| a == b)
}

/// Checks that the lengths are equal and that `agree` accepts every pair of elements.
pub fn all<A: std::fmt::Debug, B: std::fmt::Debug>(
    name: &str,
    got: &[A],
    expected: &[B],
    agree: impl Fn(&A, &B) -> bool,
) -> Result<(), String> {
    if got.len() != expected.len() {
        return Err(format!("`{name}` has {} elements, not {}", got.len(), expected.len()));
    }
    let mut wrong = (0..got.len()).filter(|&index| !agree(&got[index], &expected[index]));
    let Some(first) = wrong.next() else { return Ok(()) };
    let (count, len, got, expected) = (wrong.count() + 1, got.len(), &got[first], &expected[first]);
    Err(format!("`{name}`[{first}] is {got:?}, not {expected:?}; {count} of {len} differ"))
}

/// Checks that the relative L2 error is within `tolerance`. Any NaN fails.
pub fn near(name: &str, got: &[f32], expected: &[f64], tolerance: f64) -> Result<(), String> {
    all(name, got, expected, |_, _| true)?;
    let errors =
        got.iter().zip(expected).map(|(&got, expected)| (f64::from(got) - expected).powi(2));
    let error = errors.sum::<f64>().sqrt();
    let norm = expected.iter().map(|value| value * value).sum::<f64>().sqrt();
    if error <= tolerance * norm {
        return Ok(());
    }
    Err(format!("`{name}` has a relative error of {:.2e}, beyond {tolerance:e}", error / norm))
}
