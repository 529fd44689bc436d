//! The activations. Each function is computed in `f64`, and rounded where PyTorch rounds.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::Storage;

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// `x * sigmoid(x)`.
    Silu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 x³)))`.
    GeluTanh,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`.
    GeluErf,
    /// `max(x, 0)²`.
    ReluSquared,
}

impl Function {
    /// The function's value, in a form that does not cancel for negative `x`.
    pub fn at(self, x: f64) -> f64 {
        match self {
            Self::Silu => x * sigmoid(x),
            Self::Sigmoid => sigmoid(x),
            Self::GeluTanh => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))),
            Self::GeluErf => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
            Self::ReluSquared => x.clamp(0.0, f64::INFINITY).powi(2),
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `rn(function(x))`.
pub fn apply<T: Storage>(function: Function, x: &[T]) -> Vec<T> {
    x.iter().map(|x| T::round_from(function.at(x.widen().into()) as f32)).collect()
}

/// `rn(rn(function(gate)) * up)`: SwiGLU, GeGLU and the gates.
pub fn gated<T: Storage>(function: Function, gate: &[T], up: &[T]) -> Vec<T> {
    multiply(&apply(function, gate), up)
}

/// `rn(a * b)`.
pub fn multiply<T: Storage>(a: &[T], b: &[T]) -> Vec<T> {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| T::round_from(a.widen() * b.widen())).collect()
}

/// The SwiGLU of gpt-oss, of elements that are gate and up in turn.
pub fn clamped_swiglu<T: Storage>(interleaved: &[T], alpha: f32, limit: f32) -> Vec<T> {
    let of_pair = |pair: &[T]| {
        let gate = f64::from(pair[0].widen().clamp(f32::NEG_INFINITY, limit));
        let up = f64::from(pair[1].widen().clamp(-limit, limit));
        T::round_from(((up + 1.0) * (gate * sigmoid(f64::from(alpha) * gate))) as f32)
    };
    interleaved.chunks(2).map(of_pair).collect()
}

/// `rn(gate * factor)`, which Falcon-H1 takes first.
pub fn scale<T: Storage>(gate: &[T], factor: f32) -> Vec<T> {
    gate.iter().map(|gate| T::round_from(gate.widen() * factor)).collect()
}

/// `rn(x + bias)` for each row of `bias.len()` elements, which GPT-2 takes first.
pub fn add_bias<T: Storage>(x: &[T], bias: &[T]) -> Vec<T> {
    x.iter().zip(bias.iter().cycle()).map(|(x, b)| T::round_from(x.widen() + b.widen())).collect()
}

/// The first halves and the second halves of rows of `2 * width` elements.
pub fn halves<T: Storage>(rows: &[T], width: usize) -> [Vec<T>; 2] {
    [0, 1].map(|half| rows.chunks(width.max(1)).skip(half).step_by(2).flatten().copied().collect())
}
