//! The norms, and the steps of the epilogue before them.

use anyhow::Result;

use super::case::{Case, NEARLY_SAME, ONE_MORE_ROUNDING, SAME};
use crate::harness::Machine;
use crate::models::matrix::{Matrix, Tensor};
use crate::models::vectors::{EPS, TOKENS};

pub fn alone(machine: Machine) -> Result<()> {
    for name in ["llama_norm", "gemma_norm", "cohere_norm"] {
        let case = Case::new(machine, name)?;
        let (x, gamma) = (case.upload("x")?, case.upload("gamma")?);
        let (mut y, norm) = (Tensor::new(&case.device, x.shape)?, case.device.norm(x.view()));
        let (norm, bound) = match name {
            "llama_norm" => (norm.rms_norm(gamma.vector(), EPS), ONE_MORE_ROUNDING),
            "gemma_norm" => (norm.rms_norm(gamma.vector(), EPS).weight_bias(1.0), NEARLY_SAME),
            _ => (norm.layer_norm(gamma.vector(), EPS), NEARLY_SAME),
        };
        norm.output(y.view_mut()).launch(&case.stream)?;
        case.expect("y", &y, bound)?;
    }
    Ok(())
}

/// Qwen3's norm of q, in place, in rows that go on with other heads.
pub fn of_heads(machine: Machine) -> Result<()> {
    let case = Case::new(machine, "head_norm")?;
    let (q, gamma) = (case.load("x")?, case.upload("gamma")?);
    let (heads, width) = (q.rows() / TOKENS, q.columns);
    let q = q.with_columns(heads * width);
    let mut qkv: Tensor = Matrix::beside(&[q.clone(), q]).to(&case.device)?;
    let q = qkv.view_mut().reshape([TOKENS, 2 * heads, width])?.narrow(1, 0..heads)?;
    case.device.norm_in_place(q).rms_norm(gamma.vector(), EPS).launch(&case.stream)?;
    let qkv = qkv.read(&case.stream)?;
    case.compare("y", &qkv.take_columns(0..heads * width), ONE_MORE_ROUNDING)?;
    case.compare("x", &qkv.take_columns(heads * width..qkv.columns), SAME)
}

/// The residual and the norm of GPT-2, Gemma 3, Granite 4 H and Falcon-H1, from their decoder layers.
pub fn after_sums(machine: Machine) -> Result<()> {
    // Each case names its one further operand. The scaled sum has none, and ignores its own.
    let cases = [
        ("gpt2_norm", "beta"),
        ("sandwich", "first_gamma"),
        ("scaled_sum", "x"),
        ("two_branches", "branch"),
    ];
    for (name, other) in cases {
        let case = Case::new(machine, name)?;
        let (x, gamma, mut z) =
            (case.upload("x")?, case.upload("gamma")?, case.upload("residual")?);
        let (mut y, gamma) = (Tensor::new(&case.device, x.shape)?, gamma.vector());
        let (norm, other) =
            (case.device.norm(x.view()).add_residual(z.view_mut()), case.upload(other)?);
        let (norm, bound) = match name {
            "gpt2_norm" => (norm.layer_norm(gamma, EPS).beta(other.vector()), NEARLY_SAME),
            "sandwich" => {
                let norm = norm.sandwich_norm(other.vector(), EPS).weight_bias(1.0);
                (norm.rms_norm(gamma, EPS), NEARLY_SAME)
            }
            "scaled_sum" => (norm.scale(0.22).rms_norm(gamma, EPS), ONE_MORE_ROUNDING),
            _ => (norm.add_branch(other.view(), 0.7, 1.3).rms_norm(gamma, EPS), ONE_MORE_ROUNDING),
        };
        norm.output(y.view_mut()).launch(&case.stream)?;
        case.expect("z", &z, if name == "sandwich" { NEARLY_SAME } else { SAME })?;
        case.expect("y", &y, bound)?;
    }
    Ok(())
}

pub fn bias(machine: Machine) -> Result<()> {
    let case = Case::new(machine, "bias")?;
    let (mut x, bias) = (case.upload("x")?, case.upload("bias")?);
    case.device.norm_in_place(x.view_mut()).bias(bias.vector()).launch(&case.stream)?;
    case.expect("y", &x, SAME)
}

/// transformers' Mamba2 keeps its residual in `f32`.
pub fn f32_residual(machine: Machine) -> Result<()> {
    let case = Case::new(machine, "wide_residual")?;
    let (x, mut z) = (case.upload("x")?, case.load("residual")?.to::<f32>(&case.device)?);
    case.device.norm(x.view()).add_residual_f32(z.view_mut()).launch(&case.stream)?;
    case.compare("z", &z.read(&case.stream)?, SAME)
}
