//! The operators `conv1d` and `gated_norm`.

use pyo3::prelude::*;
use warpweld::untyped::{Conv1dArgs, GatedNormArgs};

use super::quantizer::Quantizer;
use super::sequences::{STATES, Sequences};
use crate::error::refuse;
use crate::operator::{self, Call, arguments, together};
use crate::tensor::{Input, Operand, Output};

arguments! {
    struct Conv1d<'a> {
        input: Input<'a>,
        weight: Input<'a>,
        out: Output<'a>,
        bias: Option<Input<'a>>,
        silu: Option<bool>,
        sequences: Sequences<'a>,
        dependent_launch: Option<bool>,
    }
}

fn conv1d(call: &mut Call<'_>, given: Conv1d<'_>) -> PyResult<()> {
    let mut args = Conv1dArgs::new(given.input.get(), given.weight.get(), given.out.get());
    args.bias = given.bias.map(Input::get);
    args.silu = given.silu.unwrap_or(true);
    given.sequences.fill(&mut args.sequences, &mut args.states)?;
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

arguments! {
    struct GatedNorm<'a> {
        input: Input<'a>,
        z: Input<'a>,
        out: Option<Output<'a>>,
        gamma: Option<Input<'a>>,
        eps: Option<f32>,
        groups: Option<usize>,
        per_head: Option<bool>,
        gate_last: Option<bool>,
        give_sums: Option<Output<'a>>,
        take_sums: Option<Input<'a>>,
        summed_channels: Option<usize>,
        quantizer: Quantizer<'a>,
        dependent_launch: Option<bool>,
    }
}

fn gated_norm(call: &mut Call<'_>, given: GatedNorm<'_>) -> PyResult<()> {
    let (shape, axes) =
        (given.input.0.view.shape(), if given.per_head == Some(true) { 2 } else { 1 });
    let Some(tokens) = shape.len().checked_sub(axes).map(|leading| &shape[..leading]) else {
        return Err(refuse("input", format!("has shape {shape:?}, which has too few axes")));
    };
    let mut args =
        GatedNormArgs::new(given.input.0.joined(tokens)?.get(), given.z.0.joined(tokens)?.get());
    if let Some((gamma, eps)) = together(("gamma", given.gamma), ("eps", given.eps))? {
        (args.gamma, args.eps) = (Some(gamma.get()), eps);
    }
    args.output = given.out.map(|out| out.0.joined(tokens).map(Operand::get_mut)).transpose()?;
    given.quantizer.fill(&mut args.to)?;
    args.groups = given.groups.unwrap_or(args.groups);
    args.gate_last = given.gate_last == Some(true);
    args.give_sums = given.give_sums.map(Output::get);
    let sums = ("take_sums", given.take_sums.map(Input::get));
    args.take_sums = together(sums, ("summed_channels", given.summed_channels))?;
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(
        module,
        "conv1d",
        Conv1d,
        conv1d,
        &[(&["out"], &["input"]), (STATES, STATES)]
    )?;
    operator::register!(module, "gated_norm", GatedNorm, gated_norm, &[])
}
