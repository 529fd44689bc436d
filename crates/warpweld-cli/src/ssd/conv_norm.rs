//! The kind `conv_norm`.

use anyhow::{Result, ensure};
use serde_json::Value;
use warpweld::{Half, Sequences};

use super::job::{Job, Output};

const DEFAULT_EPS: f32 = 1e-5;

pub fn run<T: Half>(job: &Job) -> Result<Vec<Output>> {
    let mut outputs = Vec::from(convolve::<T>(job)?);
    if job.input.tensor("norm_in").is_some() {
        outputs.push(normalise::<T>(job, "norm_out_gate_first", false)?);
        outputs.push(normalise::<T>(job, "norm_out_gate_last", true)?);
    }
    Ok(outputs)
}

fn convolve<T: Half>(job: &Job) -> Result<[Output; 2]> {
    let (input, weight) = (
        job.required::<T, 2>("conv_in", job.half)?,
        job.required::<T, 2>("conv_weight", job.half)?,
    );
    let (bias, before) =
        (job.optional("conv_bias", job.half)?, job.optional("conv_state_before", job.half)?);
    let offsets = job.device.upload(&job.offsets(input.shape[0])?)?;
    let mut output = job.zeros(job.half, input.shape)?;
    let mut after = job
        .zeros(job.half, [offsets.len() - 1, input.shape[1], weight.shape[1].saturating_sub(1)])?;
    let mut call = job
        .device
        .conv1d(input.view()?, weight.view()?, output.view_mut()?)
        .sequences(Sequences::packed(offsets.view([offsets.len()])?))
        .last_states(after.view_mut()?);
    if let Some(bias) = &bias {
        call = call.bias(bias.view()?);
    }
    if let Some(before) = &before {
        call = call.initial_states(before.view()?);
    }
    call.launch(&job.stream)?;
    Ok([job.output("conv_out", &output)?, job.output("conv_state_after", &after)?])
}

fn normalise<T: Half>(job: &Job, name: &'static str, gate_last: bool) -> Result<Output> {
    let (input, z) =
        (job.required::<T, 2>("norm_in", job.half)?, job.required::<T, 2>("norm_z", job.half)?);
    let (weight, mut output) =
        (job.required("norm_weight", job.half)?, job.zeros(job.half, input.shape)?);
    let channels = input.shape[1];
    let size = job
        .params
        .get("group_size", "a whole number", Value::as_u64)?
        .map_or(channels, |size| size as usize);
    ensure!(
        size > 0 && channels % size == 0,
        "`group_size` is {size}, which does not divide {channels}"
    );
    job.device
        .gated_norm(input.view()?, z.view()?)
        .groups(channels / size)
        .gate_last(gate_last)
        .rms_norm(weight.view()?, job.params.number("eps", DEFAULT_EPS)?)
        .output(output.view_mut()?)
        .launch(&job.stream)?;
    job.output(name, &output)
}
