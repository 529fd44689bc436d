//! The kinds `scan` and `decode`, which run the same recurrence.

use anyhow::{Context, Result, ensure};
use warpweld::untyped::{Checkpoints, ScanArgs, SequenceBounds};
use warpweld::{DType, TensorRef};

use super::operands::{Operands, lend};
use crate::devices::tensor::DeviceTensor;
use crate::files::{Input, Output};

/// Tensors that belong to the rest of a mixer. A file that has one is refused, since neither kind applies it.
const MIXER_TENSORS: [&str; 5] = ["gamma", "beta", "residual", "conv_weight", "conv_bias"];

/// The layer's weights and settings, which both kinds read alike.
struct Weights {
    a: DeviceTensor,
    dt_bias: Option<DeviceTensor>,
    d: Option<DeviceTensor>,
    dt_softplus: bool,
    dt_limits: [f32; 2],
}

impl Weights {
    fn read(operands: &Operands) -> Result<Self> {
        let input = operands.input;
        ensure!(
            input.required("A")?.floats()?.iter().all(|&a| a <= 0.0),
            "`A` must be at most 0; from a checkpoint's `A_log`, it is `-exp(A_log)`"
        );
        let per_channel =
            input.tensor("D").is_some_and(|d| d.shape.iter().skip(1).any(|&n| n != 1));
        Ok(Self {
            a: operands.widened("A", 1)?,
            dt_bias: operands.optional_widened("dt_bias", 1)?,
            d: operands.optional_widened("D", if per_channel { 2 } else { 1 })?,
            dt_softplus: input.flag("dt_softplus")?,
            dt_limits: dt_limits(input)?,
        })
    }

    /// Fills in all but `a`, which the constructors take.
    fn apply<'a>(&'a self, args: &mut ScanArgs<'a>) -> Result<()> {
        args.dt_bias = lend(&self.dt_bias)?;
        args.d = lend(&self.d)?;
        args.dt_softplus = self.dt_softplus;
        args.dt_limits = self.dt_limits;
        Ok(())
    }
}

fn dt_limits(input: &Input) -> Result<[f32; 2]> {
    let (low, high) = (input.number("dt_min")?, input.number("dt_max")?);
    let Some(both @ [least, most]) = input.bounds("dt_limit")? else {
        return Ok([low.unwrap_or(0.0), high.unwrap_or(f32::INFINITY)]);
    };
    ensure!(
        [low.unwrap_or(least), high.unwrap_or(most)] == both,
        "`dt_limit` is {both:?}, but `dt_min` or `dt_max` says otherwise"
    );
    Ok(both)
}

pub fn scan(operands: &Operands) -> Result<Vec<Output>> {
    let (input, batch) = (operands.input, operands.batch("x", 3)?);
    let [x, b, c] = ["x", "B", "C"].map(|name| operands.per_token(name, 3, batch));
    let (x, b, c, dt) = (x?, b?, c?, operands.per_token("dt", 2, batch)?);
    let z = input.tensor("z").map(|_| operands.per_token("z", 3, batch)).transpose()?;
    let weights = Weights::read(operands)?;
    let ([tokens, heads, channels], state_size) = (x.shape().try_into()?, c.shape()[2]);
    let offsets = operands.offsets(batch)?;
    let count = offsets.len() - 1;
    // This also refuses bad sizes, before any states are allocated for them.
    let bytes = operands.device.scan_scratch_bytes(count, tokens, [heads, channels, state_size])?;
    let states = |count| operands.zeros(DType::F32, &[count, heads, channels, state_size]);
    let (initial, mut last) = (operands.optional_widened("initial_states", 4)?, states(count)?);
    let lengths = input
        .tensor("checkpoint_lens")
        .map(|_| operands.integers("checkpoint_lens"))
        .transpose()?;
    let entries = lengths.as_ref().map_or(0, Vec::len);
    ensure!(
        lengths.iter().flatten().all(|&length| count == 1 && (0..=offsets[1]).contains(&length)),
        "`checkpoint_lens` needs a single sequence, and must lie between 0 and its length"
    );
    input.refuse_unread(&[&MIXER_TENSORS[..], &["slots"]].concat())?;

    let saved_after = operands.table(&[count, entries], lengths.as_deref().unwrap_or_default())?;
    let saved_in = operands.table(&[count, entries], &Vec::from_iter(0..entries as i32))?;
    let offsets = operands.table(&[count + 1], &offsets)?;
    let mut scratch = operands.zeros(DType::U8, &[bytes])?;
    let (mut y, mut saved) = (operands.zeros(operands.dtype, x.shape())?, states(entries)?);

    let a = weights.a.tensor()?;
    let mut args =
        ScanArgs::new(x.tensor()?, dt.tensor()?, a, b.tensor()?, c.tensor()?, y.tensor_mut()?);
    weights.apply(&mut args)?;
    args.z = lend(&z)?;
    args.sequences.bounds = SequenceBounds::Offsets(offsets.tensor()?);
    args.sequences.checkpoints =
        Some(Checkpoints { lengths: saved_after.tensor()?, slots: saved_in.tensor()? });
    args.states.initial_states = lend(&initial)?;
    args.states.last_states = Some(last.tensor_mut()?);
    args.states.checkpoint_states = Some(saved.tensor_mut()?);
    args.scratch = Some(scratch.tensor_mut()?);
    args.launch(&operands.device, &operands.stream)?;

    let stream = &operands.stream;
    let mut outputs =
        vec![operands.download_like("y", &y, "x")?, last.download("final_states", stream)?];
    outputs.extend(lengths.map(|_| saved.download("checkpoint_states", stream)).transpose()?);
    Ok(outputs)
}

/// Makes one call for each step. The file's activations are by step, and then by row.
pub fn decode(operands: &Operands) -> Result<Vec<Output>> {
    let [x, b, c] = ["x", "B", "C"].map(|name| operands.required(name, 4));
    let (x, b, c, dt) = (x?, b?, c?, operands.required("dt", 3)?);
    let (z, weights) = (operands.optional("z", 4)?, Weights::read(operands)?);
    let (mut pool, slots) = (operands.widened("pool_before", 4)?, operands.integers("slots")?);
    let mut named: Vec<_> = slots.iter().filter_map(|&slot| usize::try_from(slot).ok()).collect();
    named.sort_unstable();
    ensure!(
        named.is_sorted_by(|a, b| a < b) && named.last() < Some(&pool.shape()[0]),
        "`slots` must differ from each other and lie below {}, or be negative",
        pool.shape()[0]
    );
    let steps = x.shape()[0];
    for (name, tensor) in [("B", &b), ("C", &c), ("dt", &dt), ("z", z.as_ref().unwrap_or(&x))] {
        let found = tensor.shape()[0];
        ensure!(found == steps, "`{name}` has {found} steps, but `x` has {steps}");
    }
    let scan_tensors = ["cu_seqlens", "initial_states", "checkpoint_lens"];
    operands.input.refuse_unread(&[&MIXER_TENSORS[..], &scan_tensors].concat())?;

    let slots = operands.table(&[slots.len()], &slots)?;
    let mut y = operands.zeros(operands.dtype, x.shape())?;
    // An empty tensor may claim any number of steps, and one call checks its shapes.
    for step in 0..if x.shape().contains(&0) { steps.min(1) } else { steps } {
        let y = y.tensor_mut()?.narrow(0, step..step + 1)?.reshape(&x.shape()[1..])?;
        let [x, dt, b, c] = [&x, &dt, &b, &c].map(|tensor| one_step(tensor, step));
        let mut args = ScanArgs::decode_step(x?, dt?, weights.a.tensor()?, b?, c?, y);
        weights.apply(&mut args)?;
        args.z = z.as_ref().map(|z| one_step(z, step)).transpose()?;
        args.sequences.slots = Some(slots.tensor()?);
        args.states.state_pool = Some(pool.tensor_mut()?);
        args.launch(&operands.device, &operands.stream)
            .with_context(|| format!("in step {step}"))?;
    }
    let y = operands.download_like("y", &y, "x")?;
    Ok(vec![y, operands.download_like("pool_after", &pool, "pool_before")?])
}

fn one_step(tensor: &DeviceTensor, step: usize) -> Result<TensorRef<'_>> {
    Ok(tensor.tensor()?.narrow(0, step..step + 1)?.reshape(&tensor.shape()[1..])?)
}
