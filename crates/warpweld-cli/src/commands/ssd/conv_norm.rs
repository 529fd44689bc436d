//! The kind `conv_norm`: the causal convolution, and the gated norm if the file has its operands.

use anyhow::{Result, ensure};
use warpweld::untyped::{Conv1dArgs, GatedNormArgs, SequenceBounds};

use super::operands::{Operands, lend};
use crate::files::{Input, Output, Value};

const DEFAULT_EPS: f32 = 1e-5;

pub fn run(operands: &Operands) -> Result<Vec<Output>> {
    let mut outputs = Vec::from(convolve(operands)?);
    if operands.input.tensor("norm_in").is_some() {
        outputs.push(normalise(operands, "norm_out_gate_first", false)?);
        outputs.push(normalise(operands, "norm_out_gate_last", true)?);
    }
    operands.input.refuse_unread(&["norm_z", "gamma", "beta", "z", "residual", "slots"])?;
    Ok(outputs)
}

fn convolve(operands: &Operands) -> Result<[Output; 2]> {
    let (weight, batch) = (operands.required("conv_weight", 2)?, operands.batch("conv_in", 2)?);
    let (input, channels) = (operands.per_token("conv_in", 2, batch)?, weight.shape()[0]);
    // PyTorch's convolutions put the channels before the length. If the two are equal, the order is unknown.
    ensure!(
        operands.input.required("conv_in")?.shape.len() == 2 || batch[1] != channels,
        "`conv_in` has its {channels} channels in the middle; give it as [tokens, channels]"
    );
    let (bias, before) =
        (operands.optional("conv_bias", 1)?, operands.optional("conv_state_before", 3)?);
    let offsets = operands.offsets(batch)?;
    let states = [offsets.len() - 1, input.shape()[1], weight.shape()[1].saturating_sub(1)];
    let offsets = operands.table(&[offsets.len()], &offsets)?;
    let mut output = operands.zeros(operands.dtype, input.shape())?;
    let mut after = operands.zeros(operands.dtype, &states)?;

    let mut args = Conv1dArgs::new(input.tensor()?, weight.tensor()?, output.tensor_mut()?);
    args.bias = lend(&bias)?;
    args.sequences.bounds = SequenceBounds::Offsets(offsets.tensor()?);
    args.states.initial_states = lend(&before)?;
    args.states.last_states = Some(after.tensor_mut()?);
    args.silu = has_silu(operands.input)?;
    args.launch(&operands.device, &operands.stream)?;
    let output = operands.download_like("conv_out", &output, "conv_in")?;
    Ok([output, after.download("conv_state_after", &operands.stream)?])
}

/// As in `causal_conv1d`, an `activation` of null means none.
fn has_silu(input: &Input) -> Result<bool> {
    let is_silu = |name: &Value| matches!(&*name.text()?, "silu" | "swish").then_some(());
    let named = input.parameter("activation", "\"silu\" or null", is_silu)?;
    Ok(named.is_some() || !input.has_read("activation"))
}

fn normalise(operands: &Operands, name: &'static str, gate_last: bool) -> Result<Output> {
    let batch = operands.batch("norm_in", 2)?;
    let (input, z) =
        (operands.per_token("norm_in", 2, batch)?, operands.per_token("norm_z", 2, batch)?);
    let weight = operands.required("norm_weight", 1)?;
    let (mut output, channels) = (operands.zeros(operands.dtype, input.shape())?, input.shape()[1]);
    let size = operands.input.parameter("group_size", "a whole number", Value::count)?;
    let size = size.unwrap_or(channels);
    ensure!(
        size > 0 && channels % size == 0,
        "`group_size` is {size}, which does not divide {channels}"
    );

    let mut args = GatedNormArgs::new(input.tensor()?, z.tensor()?);
    args.groups = channels / size;
    args.gate_last = gate_last;
    args.gamma = Some(weight.tensor()?);
    args.eps = operands.input.number("eps")?.unwrap_or(DEFAULT_EPS);
    args.output = Some(output.tensor_mut()?);
    args.launch(&operands.device, &operands.stream)?;
    operands.download_like(name, &output, "norm_in")
}
