//! The steps of the fused all-reduce: the sum over ranks, the residual and RMSNorm.

use crate::Storage;

/// Adds the ranks' tensors in `f32`, in rank order from +0, and rounds once.
pub fn sum<T: Storage>(addends: impl IntoIterator<Item = impl AsRef<[T]>>) -> Vec<T> {
    let mut addends = addends.into_iter().peekable();
    let mut totals = vec![0.0; addends.peek().map_or(0, |first| first.as_ref().len())];
    for addend in addends {
        assert_eq!(addend.as_ref().len(), totals.len());
        for (total, value) in totals.iter_mut().zip(addend.as_ref()) {
            *total += value.widen();
        }
    }
    totals.into_iter().map(T::round_from).collect()
}

/// Adds the residual, and rounds.
pub fn add_residual<T: Storage>(sum: &[T], residual: &[T]) -> Vec<T> {
    assert_eq!(sum.len(), residual.len());
    sum.iter().zip(residual).map(|(s, r)| T::round_from(s.widen() + r.widen())).collect()
}

/// Applies RMSNorm to each row of `gamma.len()` elements, in the order of operations that warpweld
/// documents.
pub fn rms_norm<T: Storage>(z: &[T], gamma: &[T], beta: Option<&[T]>, eps: f32) -> Vec<T> {
    let mut y = Vec::with_capacity(z.len());
    for row in z.chunks(gamma.len()) {
        let mean = sum_of_squares(row) / gamma.len() as f32 + eps;
        let inverse = if mean.is_normal() { 1.0 / mean.sqrt() } else { f32::NAN };
        for (column, value) in row.iter().enumerate() {
            let scaled = value.widen() * inverse * gamma[column].widen();
            y.push(T::round_from(beta.map_or(scaled, |beta| scaled + beta[column].widen())));
        }
    }
    y
}

/// Computes in `f64` the norm that [`rms_norm`] approximates.
pub fn rms_norm_f64<T: Storage>(z: &[T], gamma: &[T], eps: f32) -> Vec<f64> {
    let wide = |value: &T| f64::from(value.widen());
    let normalise = |row: &[T]| {
        let mean = row.iter().map(|value| wide(value).powi(2)).sum::<f64>() / row.len() as f64;
        let rms = (mean + f64::from(eps)).sqrt();
        row.iter().zip(gamma).map(|(z, gamma)| wide(z) / rms * wide(gamma)).collect::<Vec<_>>()
    };
    z.chunks(gamma.len()).flat_map(normalise).collect()
}

fn sum_of_squares<T: Storage>(row: &[T]) -> f32 {
    ordered_sum(row, |sum, value| value.mul_add(value, sum))
}

/// Reduces a row in the documented order. Each 8 elements are reduced in two interleaved chains,
/// and each 256 by a pairwise tree. Those results go in turn to 32 running sums, which a last
/// pairwise tree adds up.
pub fn ordered_sum<T: Storage>(row: &[T], add: fn(f32, f32) -> f32) -> f32 {
    let of_eight = |eight: &[T]| {
        let mut chains = [0.0f32; 2];
        for (index, value) in eight.iter().enumerate() {
            chains[index % 2] = add(chains[index % 2], value.widen());
        }
        chains[0] + chains[1]
    };
    let mut running = vec![0.0; 32];
    for (index, tile) in row.chunks(256).enumerate() {
        running[index % 32] += pairwise(tile.chunks(8).map(of_eight).collect());
    }
    pairwise(running)
}

fn pairwise(mut terms: Vec<f32>) -> f32 {
    while terms.len() > 1 {
        terms = terms.chunks(2).map(|pair| pair.iter().sum()).collect();
    }
    terms[0]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample;

    #[test]
    fn the_documented_order_is_close_to_the_exact_norm() {
        for hidden in [1, 7, 257, 2880, 65_536] {
            let z = sample::activations::<f32>(1, 2 * hidden);
            let gamma = sample::activations::<f32>(2, hidden);
            let exact = rms_norm_f64(&z, &gamma, 1e-6);
            for (y, exact) in rms_norm(&z, &gamma, None, 1e-6).into_iter().zip(exact) {
                assert!((f64::from(y) - exact).abs() <= 1e-6 * exact.abs(), "{y} {exact}");
            }
        }
    }
}
