//! The MoE finalize, which sums the outputs of each token's experts.

use crate::Storage;

/// The operands of [`finalize`]. Every tensor is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a, T> {
    /// The shape of the result, `[tokens, hidden]`.
    pub shape: [usize; 2],
    /// The routed experts' outputs, `[rows, hidden]`.
    pub outputs: &'a [T],
    /// The row of each choice, `[tokens, top_k]`. -1 is passed over.
    pub indices: &'a [i32],
    /// The weight of each choice, widened, `[tokens, top_k]`. The default is 1.
    pub weights: Option<&'a [f32]>,
    /// The factor of the routed sum.
    pub factor: f32,
    /// The shared expert's output, `[tokens, hidden]`. The default is +0.
    pub shared: Option<&'a [T]>,
    /// Each token's factor for `shared`. The default is 1.
    pub gate: Option<&'a [f32]>,
}

/// Adds up `weight * row` by fused multiply-adds, in the order of the choices and from +0. Then gives
/// `fma(gate, shared, sum * factor)`, rounded to `T`. A token with an index out of range becomes NaN.
pub fn finalize<T: Storage>(experts: &Experts<'_, T>) -> Vec<T> {
    let Experts { shape: [tokens, hidden], outputs, indices, weights, factor, shared, gate } =
        *experts;
    let (top_k, mut result) = (indices.len() / tokens.max(1), Vec::with_capacity(tokens * hidden));
    for token in 0..tokens {
        for column in 0..hidden {
            let mut sum = 0.0;
            for choice in
                (token * top_k..(token + 1) * top_k).filter(|&choice| indices[choice] != -1)
            {
                let row = usize::try_from(indices[choice]).ok();
                let value = row.and_then(|row| outputs.get(row * hidden + column));
                let weight = weights.map_or(1.0, |weights| weights[choice]);
                sum = value.map_or(f32::NAN, |value| weight.mul_add(value.widen(), sum));
            }
            let shared = shared.map_or(0.0, |shared| shared[token * hidden + column].widen());
            result.push(T::round_from(
                gate.map_or(1.0, |gate| gate[token]).mul_add(shared, sum * factor),
            ));
        }
    }
    result
}
