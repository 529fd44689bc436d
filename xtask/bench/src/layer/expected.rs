//! What the reference makes of one token.

use warpweld::{Activation, bf16};
use warpweld_reference::activation::{self, Function};
use warpweld_reference::fused;

use super::case::{Case, Operation};
use super::operands::EPS;

/// Returns the token's plain output. `x` is its whole row of the input.
pub fn token(case: Case, [x, residual, gamma, beta]: [&[bf16]; 4]) -> Vec<bf16> {
    let [_, heads, width] = case.shape;
    let gemma = |z: &[bf16], weights: &[bf16]| {
        let norm = Some((weights.iter().map(|weight| weight.to_f32()).collect(), EPS));
        fused::Epilogue { norm, weight_bias: 1.0, ..Default::default() }.apply(z).1
    };
    let gated = |function| activation::gated(function, &x[..width], &x[width..]);
    match case.operation {
        Operation::Rms | Operation::HeadNorm { .. } => {
            fused::rms_norm(&x[..heads * width], gamma, None, EPS)
        }
        Operation::AddRms => fused::rms_norm(&fused::add_residual(x, residual), gamma, None, EPS),
        Operation::Gemma => gemma(x, gamma),
        Operation::Sandwich => gemma(&fused::add_residual(&gemma(x, beta), residual), gamma),
        Operation::LayerNorm => fused::layer_norm(x, gamma, Some(beta), EPS),
        Operation::Activation(activation) => match activation {
            Activation::SwiGlu => gated(Function::Silu),
            Activation::GeGluTanh => gated(Function::GeluTanh),
            Activation::ClampedSwiGlu { alpha, limit } => {
                activation::clamped_swiglu(x, alpha, limit)
            }
            Activation::GeluTanh => activation::apply(Function::GeluTanh, x),
            Activation::GeluErf => activation::apply(Function::GeluErf, x),
            Activation::ReluSquared => activation::apply(Function::ReluSquared, x),
            _ => gated(Function::Sigmoid),
        },
    }
}
