//! The activations and the bare gates.

use anyhow::Result;
use warpweld::Activation::{self, *};

use super::case::{Bound, Case, NEARLY_SAME, SAME};
use crate::harness::Machine;
use crate::models::matrix::{Matrix, Tensor};

/// PyTorch's GELU adds 1 to a function that nears -1, so its negative tail has only an absolute accuracy.
const GELU: Bound = Bound { ulps: 1.0, floor: 1.0 / 512.0, share: 0.03 };

pub fn all(machine: Machine) -> Result<()> {
    let case = Case::new(machine, "activations")?;
    let (gate, up) = (case.load("gate")?, case.load("up")?);
    let halves = Matrix::beside(&[gate.clone(), up.clone()]);
    let alternating = Matrix::beside(&[gate.clone().with_columns(1), up.with_columns(1)]);
    let alternating = alternating.with_columns(halves.columns);
    let cases: [(_, Activation, _, _); 10] = [
        ("swiglu", SwiGlu, &halves, NEARLY_SAME),
        ("scaled_swiglu", SwiGlu, &halves, NEARLY_SAME),
        ("clamped_swiglu", ClampedSwiGlu { alpha: 1.702, limit: 7.0 }, &alternating, NEARLY_SAME),
        ("gelu_tanh", GeluTanh, &gate, GELU),
        ("gelu_erf", GeluErf, &gate, GELU),
        ("geglu_tanh", GeGluTanh, &halves, GELU),
        ("geglu_erf", GeGluErf, &halves, GELU),
        ("relu2", ReluSquared, &gate, SAME),
        ("silu_gate", SwiGlu, &gate, NEARLY_SAME),
        ("sigmoid_gate", SigmoidGate, &gate, NEARLY_SAME),
    ];
    for (name, activation, input, bound) in cases {
        let (input, up): (Tensor, _) = (input.to(&case.device)?, case.upload("up")?);
        let mut y = Tensor::new(&case.device, up.shape)?;
        let call = case.device.activation(activation, input.view());
        let call = match name {
            "scaled_swiglu" => call.gate_factor(1.7),
            "silu_gate" | "sigmoid_gate" => call.up(up.view()),
            _ => call,
        };
        call.output(y.view_mut()).launch(&case.stream)?;
        case.expect(name, &y, bound)?;
    }
    Ok(())
}
