//! The kind `conv_norm`.

use anyhow::{Result, ensure};
use warpweld::{Half, Sequences};

use super::job::{Job, Output};
use crate::files::Value;

const DEFAULT_EPS: f32 = 1e-5;

pub fn run<T: Half>(job: &Job) -> Result<Vec<Output>> {
    let mut outputs = Vec::from(convolve::<T>(job)?);
    if job.input.tensor("norm_in").is_some() {
        outputs.push(normalise::<T>(job, "norm_out_gate_first", false)?);
        outputs.push(normalise::<T>(job, "norm_out_gate_last", true)?);
    }
    job.input.refuse_unread(&["norm_z", "gamma", "beta", "z", "residual", "slots"])?;
    Ok(outputs)
}

fn convolve<T: Half>(job: &Job) -> Result<[Output; 2]> {
    let (weight, batch) =
        (job.required::<T, 2>("conv_weight", job.half)?, job.batch("conv_in", 2)?);
    let (input, channels) = (job.activations::<T, 2>("conv_in", batch)?, weight.shape[0]);
    // PyTorch's convolutions put the channels before the length, and a square could be either.
    ensure!(
        job.input.required("conv_in")?.shape.len() == 2 || batch[1] != channels,
        "`conv_in` has its {channels} channels in the middle; give it as [tokens, channels]"
    );
    let (bias, before) =
        (job.optional("conv_bias", job.half)?, job.optional("conv_state_before", job.half)?);
    let offsets = job.device.upload(&job.offsets(batch)?)?;
    let mut output = job.zeros(job.half, input.shape)?;
    let mut after = job
        .zeros(job.half, [offsets.len() - 1, input.shape[1], weight.shape[1].saturating_sub(1)])?;
    let mut call = job
        .device
        .conv1d(input.view()?, weight.view()?, output.view_mut()?)
        .sequences(Sequences::packed(offsets.view([offsets.len()])?))
        .last_states(after.view_mut()?)
        .silu(has_silu(job)?);
    if let Some(bias) = &bias {
        call = call.bias(bias.view()?);
    }
    if let Some(before) = &before {
        call = call.initial_states(before.view()?);
    }
    call.launch(&job.stream)?;
    Ok([job.output_like("conv_out", &output, "conv_in")?, job.output("conv_state_after", &after)?])
}

/// As in `causal_conv1d`, an `activation` of null means none.
fn has_silu(job: &Job) -> Result<bool> {
    let is_silu = |name: &Value| matches!(&*name.text()?, "silu" | "swish").then_some(());
    let named = job.input.parameter("activation", "\"silu\" or null", is_silu)?;
    Ok(named.is_some() || !job.input.has_read("activation"))
}

fn normalise<T: Half>(job: &Job, name: &'static str, gate_last: bool) -> Result<Output> {
    let batch = job.batch("norm_in", 2)?;
    let [input, z] = ["norm_in", "norm_z"].map(|name| job.activations::<T, 2>(name, batch));
    let (input, z) = (input?, z?);
    let (weight, mut output) =
        (job.required("norm_weight", job.half)?, job.zeros(job.half, input.shape)?);
    let channels = input.shape[1];
    let size =
        job.input.parameter("group_size", "a whole number", Value::count)?.unwrap_or(channels);
    ensure!(
        size > 0 && channels % size == 0,
        "`group_size` is {size}, which does not divide {channels}"
    );
    job.device
        .gated_norm(input.view()?, z.view()?)
        .groups(channels / size)
        .gate_last(gate_last)
        .rms_norm(weight.view()?, job.input.number("eps")?.unwrap_or(DEFAULT_EPS))
        .output(output.view_mut()?)
        .launch(&job.stream)?;
    job.output_like(name, &output, "norm_in")
}
