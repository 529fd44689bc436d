//! The kinds `mixer` and `mixer_step`, which run a whole mixer on the output of its input projection.

use anyhow::{Context, Result, ensure};
use warpweld::DType;
use warpweld::untyped::{Mamba2MixerArgs, ScanMode, SequenceBounds};

use super::conv_norm::{ConvStates, DEFAULT_EPS, floats};
use super::scan::Weights;
use crate::commands::recurrent::operands::{Operands, lend};
use crate::commands::recurrent::states::{FINAL, INITIAL, States, initial_states, state_dtype};
use crate::files::{Output, Value};

pub const PROJECTION: &str = "zxBCdt";
/// What belongs to another kind, or to another mixer than Mamba-2's.
const OTHER_TENSORS: [&str; 7] =
    ["gamma", "beta", "residual", "slots", "num_accepted_tokens", "pool_before", "checkpoint_lens"];

pub fn prompts(operands: &Operands) -> Result<Vec<Output>> {
    run(operands, ScanMode::Prefill)
}

pub fn step(operands: &Operands) -> Result<Vec<Output>> {
    run(operands, ScanMode::Decode)
}

fn run(operands: &Operands, mode: ScanMode) -> Result<Vec<Output>> {
    let (input, batch) = (operands.input, operands.batch(PROJECTION, 2)?);
    let (projection, weights) =
        (operands.per_token(PROJECTION, 2, batch)?, Weights::read(operands)?);
    ensure!(
        weights.dt_softplus || !input.has_read("dt_softplus"),
        "`dt_softplus` is false, but a mixer always applies softplus"
    );
    let filters = floats(operands, "conv_weight", 2)?;
    let [bias, gamma] = ["conv_bias", "norm_weight"]
        .map(|name| input.tensor(name).map(|_| floats(operands, name, 1)).transpose());
    let (bias, gamma) = (bias?, gamma?);
    let groups = input.parameter("ngroups", "a whole number", Value::count)?.unwrap_or(1);
    let [tokens, width] = projection.shape().try_into()?;
    let (heads, channels) = (weights.a.shape()[0], filters.shape()[0]);
    let sizes @ [_, head_dim, _, state_size] = sizes([width, heads, channels, groups])?;
    let offsets = operands.offsets(batch)?;
    let (count, inner) = (offsets.len() - 1, heads * head_dim);
    // This also refuses bad sizes, before any states are allocated for them.
    let bytes = operands.device.mamba2_mixer_scratch_bytes::<f32>(count, tokens, sizes)?;
    let (offsets, dtype) =
        (operands.table(&[count + 1], &offsets)?, state_dtype(operands, INITIAL)?);
    let mut conv_states = ConvStates::upload(operands, &filters, count, false)?;
    let initial = initial_states(operands, dtype)?;
    let mut last = States::zeros(operands, dtype, [count, heads, head_dim, state_size], head_dim)?;
    let mut scratch = operands.zeros(DType::U8, &[bytes])?;
    let mut output = operands.zeros(operands.dtype, &[tokens, inner])?;

    let (z, rest) = projection.tensor()?.split_at(1, inner)?;
    let (xbc, dt) = rest.split_at(1, channels)?;
    let mut args = Mamba2MixerArgs::new(xbc, dt, filters.tensor()?, weights.a.tensor()?);
    (args.mode, args.groups, args.z, args.conv_bias) = (mode, groups, Some(z), lend(&bias)?);
    (args.dt_bias, args.d) = (lend(&weights.dt_bias)?, lend(&weights.d)?);
    (args.dt_limits, args.gamma) = (weights.dt_limits, lend(&gamma)?);
    if gamma.is_some() {
        args.eps = input.number("eps")?.unwrap_or(DEFAULT_EPS);
        args.norm_groups = input.parameter("norm_groups", "a whole number", Value::count)?;
        args.gate_last = input.flag("norm_before_gate")?;
    }
    input.refuse_unread(&OTHER_TENSORS)?;
    args.sequences.bounds = SequenceBounds::Offsets(offsets.tensor()?);
    conv_states.lend(&mut args.conv_states)?;
    (args.states.initial_states, args.scales.initial_scales) = States::lend_initial(&initial)?;
    (args.states.last_states, args.scales.last_scales) = last.lend()?;
    (args.output, args.scratch) = (Some(output.tensor_mut()?), Some(scratch.tensor_mut()?));
    args.launch(&operands.device, &operands.stream)?;

    let mut shape = input.required(PROJECTION)?.shape.to_vec();
    if let Some(columns) = shape.iter_mut().rfind(|length| **length == width) {
        *columns = inner;
    }
    let mut outputs = vec![output.download("out", &operands.stream)?.with_shape(&shape)];
    outputs.push(conv_states.download(operands)?);
    outputs.extend(last.download(operands, FINAL, None)?);
    Ok(outputs)
}

/// Finds `[H, P, G, N]` from the width of the projection, the heads, the convolution's channels and the groups.
fn sizes([width, heads, channels, groups]: [usize; 4]) -> Result<[usize; 4]> {
    let quotient = |total: usize, by: usize| total.checked_div(by).filter(|it| it * by == total);
    let find = || {
        let inner = width.checked_sub(channels)?.checked_sub(heads)?;
        let state_size = quotient(channels.checked_sub(inner)?, groups.checked_mul(2)?)?;
        Some([heads, quotient(inner, heads)?, groups, state_size])
    };
    find().with_context(|| {
        format!(
            "`{PROJECTION}` has {width} columns, which do not divide into z, x, B, C and dt for the \
             {heads} heads of `A`, the {channels} channels of `conv_weight` and an `ngroups` of {groups}"
        )
    })
}
