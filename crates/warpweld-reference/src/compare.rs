//! Comparisons that say where two tensors first differ.

use crate::Storage;

/// Bit for bit, except that any NaN equals any NaN.
pub fn same_floats<T: Storage>(name: &str, got: &[T], expected: &[T]) -> Result<(), String> {
    all(name, got, expected, |a, b| a.bits() == b.bits() || (a.is_nan() && b.is_nan()))
}

/// Byte for byte.
pub fn same_bytes(name: &str, got: &[u8], expected: &[u8]) -> Result<(), String> {
    all(name, got, expected, |a, b| a == b)
}

/// By any rule.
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
