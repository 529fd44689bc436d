//! The operator `activation`.

use pyo3::prelude::*;
use warpweld::Activation;
use warpweld::untyped::ActivationArgs;

use super::quantizer::Quantizer;
use crate::error::refuse;
use crate::operator::{self, Call, arguments, choose, together};
use crate::tensor::{Input, Output};

/// The one function that has numbers of its own is `None` here.
const FUNCTIONS: &[(&str, Option<Activation>)] = &[
    ("swiglu", Some(Activation::SwiGlu)),
    ("clamped_swiglu", None),
    ("geglu_tanh", Some(Activation::GeGluTanh)),
    ("geglu_erf", Some(Activation::GeGluErf)),
    ("sigmoid_gate", Some(Activation::SigmoidGate)),
    ("gelu_tanh", Some(Activation::GeluTanh)),
    ("gelu_erf", Some(Activation::GeluErf)),
    ("relu_squared", Some(Activation::ReluSquared)),
];

arguments! {
    struct Activate<'a> {
        input: Input<'a>,
        function: &'a str,
        out: Option<Output<'a>>,
        up: Option<Input<'a>>,
        gate_factor: Option<f32>,
        bias: Option<Input<'a>>,
        alpha: Option<f32>,
        limit: Option<f32>,
        quantizer: Quantizer<'a>,
        row_counts: Option<Input<'a>>,
        dependent_launch: Option<bool>,
    }
}

fn activation(call: &mut Call<'_>, given: Activate<'_>) -> PyResult<()> {
    let clamp = together(("alpha", given.alpha), ("limit", given.limit))?;
    let function = match (choose("function", given.function, FUNCTIONS)?, clamp) {
        (Some(function), None) => function,
        (None, Some((alpha, limit))) => Activation::ClampedSwiGlu { alpha, limit },
        _ => return Err(refuse("alpha", "and `limit` go with clamped_swiglu, and only with that")),
    };
    let mut args = ActivationArgs::new(function, given.input.get());
    args.up = given.up.map(Input::get);
    args.gate_factor = given.gate_factor;
    args.bias = given.bias.map(Input::get);
    args.output = given.out.map(Output::get);
    given.quantizer.fill(&mut args.to)?;
    args.row_counts = given.row_counts.map(Input::get);
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "activation", Activate, activation, &[(&["out"], &["input", "up"])])
}
