//! The causal convolution and the gated norm of a recurrent layer, in `f64`.

use crate::ssd::silu;

/// Computes one channel of the causal convolution. `inputs` starts with the state, which has one
/// element fewer than `weights`.
pub fn convolve(inputs: &[f32], weights: &[f32], bias: f32, with_silu: bool) -> Vec<f64> {
    let output = |window: &[f32]| {
        let products = window.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w));
        let sum = f64::from(bias) + products.sum::<f64>();
        if with_silu { silu(sum) } else { sum }
    };
    inputs.windows(weights.len()).map(output).collect()
}

/// The inputs before a call's first token, out of one channel's `state`. Under speculative decoding, they end
/// with the last of the previous call's tokens that was `accepted`.
pub fn history(state: &[f32], width: usize, accepted: Option<usize>) -> &[f32] {
    match width {
        1 => &[],
        _ => &state[accepted.unwrap_or(1).max(1) - 1..][..width - 1],
    }
}

/// What a call writes to the first columns of one channel's state, given its [`history`] and then its tokens.
/// A call that `speculates` keeps all but the oldest of them, or writes nothing if it has no token.
pub fn next_state(inputs: &[f32], width: usize, speculates: bool) -> &[f32] {
    let tokens = inputs.len() - (width - 1);
    match speculates && width > 1 {
        true if tokens == 0 => &[],
        true => &inputs[1..],
        false => &inputs[tokens..],
    }
}

/// The gated RMSNorm of one group of one token.
pub fn gated_norm(y: &[f32], z: &[f32], weight: &[f32], eps: f32, gate_last: bool) -> Vec<f64> {
    let gated = |at: usize| f64::from(y[at]) * silu(z[at].into());
    let squares = (0..y.len()).map(|at| if gate_last { y[at].into() } else { gated(at) }.powi(2));
    let rms = (squares.sum::<f64>() / y.len() as f64 + f64::from(eps)).sqrt();
    (0..y.len()).map(|at| f64::from(weight[at]) * gated(at) / rms).collect()
}
