//! The steps of the fused all-reduce: the sum over ranks, and the epilogue.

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
        let inverse = inverse_root(sum_of_squares(row) / gamma.len() as f32 + eps);
        for (column, value) in row.iter().enumerate() {
            let scaled = value.widen() * inverse * gamma[column].widen();
            y.push(T::round_from(beta.map_or(scaled, |beta| scaled + beta[column].widen())));
        }
    }
    y
}

/// The steps of an epilogue. Operands are widened to `f32`, whatever type they are stored in.
#[derive(Clone, Debug, Default)]
pub struct Epilogue {
    /// The vector that is added first.
    pub bias: Option<Vec<f32>>,
    /// The weights and the `eps` of an RMSNorm before the residual.
    pub sandwich_norm: Option<(Vec<f32>, f32)>,
    /// A second branch, the factor of the sum, and the factor of that branch.
    pub branch: Option<(Vec<f32>, f32, f32)>,
    /// The last factor before the residual.
    pub scale: Option<f32>,
    /// The matrix that is added to give `z`.
    pub residual: Option<Vec<f32>>,
    /// Whether `z` stays `f32`.
    pub f32_z: bool,
    /// The weights and the `eps` of the norm of `z`.
    pub norm: Option<(Vec<f32>, f32)>,
    /// Whether that is LayerNorm, and not RMSNorm.
    pub layer_norm: bool,
    /// The number that is added to the weights of both norms.
    pub weight_bias: f32,
    /// The vector that is added after the norm of `z`.
    pub beta: Option<Vec<f32>>,
}

impl Epilogue {
    /// Computes `z` and `y` from the sum. Unless `f32_z` is set, `z` holds only values of `T`.
    pub fn apply<T: Storage>(&self, sum: &[T]) -> (Vec<f32>, Vec<T>) {
        let rn = |value: f32| T::round_from(value).widen();
        let mut z: Vec<f32> = sum.iter().map(|value| value.widen()).collect();
        if let Some(bias) = &self.bias {
            z = z.iter().zip(bias.iter().cycle()).map(|(s, bias)| rn(s + bias)).collect();
        }
        if let Some((gamma, eps)) = &self.sandwich_norm {
            z = rms_norm(&z, &self.weights(gamma), None, *eps).into_iter().map(rn).collect();
        }
        if let Some((branch, own_factor, branch_factor)) = &self.branch {
            assert_eq!(z.len(), branch.len());
            let both = |(s, branch)| rn(rn(s * own_factor) + rn(branch * branch_factor));
            z = z.iter().zip(branch).map(both).collect();
        }
        if let Some(scale) = self.scale {
            z = z.iter().map(|s| rn(s * scale)).collect();
        }
        if let Some(residual) = &self.residual {
            z = add_residual(&z, residual);
        }
        if !self.f32_z {
            z = z.into_iter().map(rn).collect();
        }
        let norm = if self.layer_norm { layer_norm::<f32> } else { rms_norm::<f32> };
        let y = match &self.norm {
            Some((gamma, eps)) => norm(&z, &self.weights(gamma), self.beta.as_deref(), *eps),
            None => z.clone(),
        };
        (z, y.into_iter().map(T::round_from).collect())
    }

    fn weights(&self, gamma: &[f32]) -> Vec<f32> {
        // Adding 0 would change a weight of -0.
        let biased = |w: &f32| if self.weight_bias == 0.0 { *w } else { self.weight_bias + w };
        gamma.iter().map(biased).collect()
    }
}

/// Applies LayerNorm to each row of `gamma.len()` elements, in the order of operations that warpweld
/// documents.
pub fn layer_norm<T: Storage>(z: &[T], gamma: &[T], beta: Option<&[T]>, eps: f32) -> Vec<T> {
    let (mut y, share) = (Vec::with_capacity(z.len()), 1.0 / gamma.len() as f32);
    for row in z.chunks(gamma.len()) {
        let around = |centre: f32| row.iter().map(|z| z.widen() - centre).collect::<Vec<_>>();
        let mean_around = |centre| ordered_sum(&around(centre), |sum, d| sum + d) * share;
        let (mean, mean_square) = (mean_around(0.0), sum_of_squares(row) * share);
        let (mut centre, mut remainder, mut around_centre) = (0.0, mean, mean_square);
        let mean_is_small = mean * mean <= 0.25 * mean_square && mean_square.is_finite();
        if !mean_is_small {
            let correction = mean_around(mean);
            centre = mean + correction;
            let squares = sum_of_squares(&around(centre));
            remainder = if squares == 0.0 { 0.0 } else { correction - (centre - mean) };
            around_centre = squares * share;
        }
        let inverse = inverse_root(around_centre - remainder * remainder + eps);
        for (column, deviation) in around(centre).into_iter().enumerate() {
            let standard = deviation.mul_add(inverse, -remainder * inverse);
            let beta = beta.map_or(0.0, |beta| beta[column].widen());
            y.push(T::round_from(standard.mul_add(gamma[column].widen(), beta)));
        }
    }
    y
}

fn inverse_root(mean_square: f32) -> f32 {
    if mean_square.is_normal() && mean_square > 0.0 { 1.0 / mean_square.sqrt() } else { f32::NAN }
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

/// Computes in `f64` the row that [`layer_norm`] approximates if its weights are 1.
pub fn standardise_f64<T: Storage>(row: &[T], eps: f32) -> Vec<f64> {
    let wide = || row.iter().map(|value| f64::from(value.widen()));
    let mean = wide().sum::<f64>() / row.len() as f64;
    let variance = wide().map(|value| (value - mean).powi(2)).sum::<f64>() / row.len() as f64;
    wide().map(|value| (value - mean) / (variance + f64::from(eps)).sqrt()).collect()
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
