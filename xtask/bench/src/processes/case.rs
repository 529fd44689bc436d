//! The sizes and the variants that the ranks time, in the order in which they report them.

/// From this many bytes on, the residual and the norm are timed too.
const LEAST_FUSED: usize = 1 << 20;

/// One variant of the in-place all-reduce.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Work {
    pub symmetric: bool,
    pub residual: Option<Residual>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    Sharded,
    Replicated,
}

pub fn sizes() -> impl Iterator<Item = usize> {
    (13..=26).map(|shift| 1 << shift)
}

/// Returns the variants of one size. A plain all-reduce comes before the fused ones that are compared
/// with it.
pub fn works(bytes: usize) -> impl Iterator<Item = Work> {
    let residuals = [None, Some(Residual::Sharded), Some(Residual::Replicated)];
    let count = if bytes < LEAST_FUSED { 1 } else { residuals.len() };
    [true, false].into_iter().flat_map(move |symmetric| {
        residuals.into_iter().take(count).map(move |residual| Work { symmetric, residual })
    })
}
