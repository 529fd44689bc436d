//! The kinds `scan` and `decode`.

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use warpweld::{Half, PByN, Scan, Sequences, View};

use super::job::{Held, Job, Output};

/// Operands of the rest of a mixer, which neither kind applies.
const OF_THE_MIXER: [&str; 5] = ["gamma", "beta", "residual", "conv_weight", "conv_bias"];

/// What both kinds know of the layer.
struct Weights {
    a: Held<f32, 1>,
    dt_bias: Option<Held<f32, 1>>,
    d_per_head: Option<Held<f32, 1>>,
    d_per_channel: Option<Held<f32, 2>>,
    softplus: bool,
    limits: [f32; 2],
}

impl Weights {
    fn read(job: &Job) -> Result<Self> {
        ensure!(
            job.input.required("A")?.floats()?.iter().all(|&a| a <= 0.0),
            "`A` must be at most 0; from a checkpoint's `A_log`, it is `-exp(A_log)`"
        );
        let per_channel =
            job.input.tensor("D").is_some_and(|d| d.shape.iter().skip(1).any(|&n| n != 1));
        Ok(Self {
            a: job.widened("A")?,
            dt_bias: job.optional_widened("dt_bias")?,
            d_per_head: if per_channel { None } else { job.optional_widened("D")? },
            d_per_channel: if per_channel { job.optional_widened("D")? } else { None },
            softplus: job.input.flag("dt_softplus")?,
            limits: Self::limits(job)?,
        })
    }

    fn limits(job: &Job) -> Result<[f32; 2]> {
        let (low, high) = (job.input.number("dt_min")?, job.input.number("dt_max")?);
        let Some(both @ [least, most]) = job.input.bounds("dt_limit")? else {
            return Ok([low.unwrap_or(0.0), high.unwrap_or(f32::INFINITY)]);
        };
        ensure!(
            [low.unwrap_or(least), high.unwrap_or(most)] == both,
            "`dt_limit` is {both:?}, but `dt_min` or `dt_max` says otherwise"
        );
        Ok(both)
    }

    fn apply<'a, T: Half>(
        &'a self,
        mut call: Scan<'a, T>,
        z: Option<View<'a, T, 3>>,
    ) -> Result<Scan<'a, T>> {
        if let Some(bias) = &self.dt_bias {
            call = call.dt_bias(bias.view()?);
        }
        if let Some(d) = &self.d_per_head {
            call = call.skip(d.view()?);
        }
        if let Some(d) = &self.d_per_channel {
            call = call.skip_per_channel(d.view()?);
        }
        if let Some(z) = z {
            call = call.gate(z);
        }
        Ok(call.dt_softplus(self.softplus).dt_limits(self.limits[0], self.limits[1]))
    }
}

pub fn scan<T: Half>(job: &Job) -> Result<Vec<Output>> {
    let batch = job.batch("x", 3)?;
    let [x, b, c] = ["x", "B", "C"].map(|name| job.activations::<T, 3>(name, batch));
    let (x, b, c, dt) = (x?, b?, c?, job.activations::<T, 2>("dt", batch)?);
    let z = job.input.tensor("z").map(|_| job.activations::<T, 3>("z", batch)).transpose()?;
    let weights = Weights::read(job)?;
    let ([tokens, heads, channels], state_size) = (x.shape, c.shape[2]);
    let offsets = job.offsets(batch)?;
    let count = offsets.len() - 1;
    let bytes = job.device.scan_scratch_bytes(count, tokens, [heads, channels, state_size])?;
    let states = |count| job.zeros::<f32, 4>(Dtype::F32, [count, heads, channels, state_size]);
    let (initial, mut last) = (job.optional_widened::<4>("initial_states")?, states(count)?);
    let lengths =
        job.input.tensor("checkpoint_lens").map(|_| job.integers("checkpoint_lens")).transpose()?;
    let entries = lengths.as_ref().map_or(0, Vec::len);
    ensure!(
        lengths.iter().flatten().all(|&length| count == 1 && (0..=offsets[1]).contains(&length)),
        "`checkpoint_lens` needs a single sequence, and must lie between 0 and its length"
    );
    job.input.refuse_unread(&[&OF_THE_MIXER[..], &["slots"]].concat())?;

    let table = |values: &[i32]| job.upload(Dtype::I32, [count, entries], values);
    let (saved_after, saved_in) = (
        table(lengths.as_deref().unwrap_or_default())?,
        table(&Vec::from_iter(0..entries as i32))?,
    );
    let (offsets, mut scratch) = (job.device.upload(&offsets)?, job.device.zeros::<u8>(bytes)?);
    let (mut y, mut saved) = (job.zeros::<T, 3>(job.half, x.shape)?, states(entries)?);
    let sequences = Sequences::packed(offsets.view([count + 1])?)
        .checkpoints(saved_after.view()?, saved_in.view()?);
    let mut call = job
        .device
        .scan(x.view()?, dt.view()?, weights.a.view()?, b.view()?, c.view()?, y.view_mut()?)
        .sequences(sequences)
        .last_states(PByN(last.view_mut()?))
        .checkpoint_states(PByN(saved.view_mut()?))
        .scratch(scratch.view_mut([bytes])?);
    if let Some(initial) = &initial {
        call = call.initial_states(PByN(initial.view()?));
    }
    weights.apply(call, z.as_ref().map(Held::view).transpose()?)?.launch(&job.stream)?;

    let mut outputs = vec![job.output_like("y", &y, "x")?, job.output("final_states", &last)?];
    outputs.extend(lengths.map(|_| job.output("checkpoint_states", &saved)).transpose()?);
    Ok(outputs)
}

pub fn decode<T: Half>(job: &Job) -> Result<Vec<Output>> {
    let [x, b, c] = ["x", "B", "C"].map(|name| job.required::<T, 4>(name, job.half));
    let (x, b, c, dt) = (x?, b?, c?, job.required::<T, 3>("dt", job.half)?);
    let (z, weights) = (job.optional::<T, 4>("z", job.half)?, Weights::read(job)?);
    let (mut pool, slots) = (job.widened::<4>("pool_before")?, job.integers("slots")?);
    let mut named: Vec<_> = slots.iter().filter_map(|&slot| usize::try_from(slot).ok()).collect();
    named.sort_unstable();
    ensure!(
        named.is_sorted_by(|a, b| a < b) && named.last() < Some(&pool.shape[0]),
        "`slots` must differ from each other and lie below {}, or be negative",
        pool.shape[0]
    );
    let [steps, rows, heads, channels] = x.shape;
    let others = [
        ("B", b.shape[0]),
        ("C", c.shape[0]),
        ("dt", dt.shape[0]),
        ("z", z.as_ref().map_or(steps, |z| z.shape[0])),
    ];
    for (name, found) in others {
        ensure!(found == steps, "`{name}` has {found} steps, but `x` has {steps}");
    }
    let of_the_scan = ["cu_seqlens", "initial_states", "checkpoint_lens"];
    job.input.refuse_unread(&[&OF_THE_MIXER[..], &of_the_scan].concat())?;

    let (slots, mut y) = (job.device.upload(&slots)?, job.zeros::<T, 4>(job.half, x.shape)?);
    let sequences = Sequences::equal(rows).slots(slots.view([slots.len()])?);
    for step in 0..if x.shape.contains(&0) { steps.min(1) } else { steps } {
        let dt = dt.view()?.narrow(0, step..step + 1)?.reshape([dt.shape[1], dt.shape[2]])?;
        let y = y.view_mut()?.narrow(0, step..step + 1)?.reshape([rows, heads, channels])?;
        let call = job
            .device
            .decode_step(
                of_step(&x, step)?,
                dt,
                weights.a.view()?,
                of_step(&b, step)?,
                of_step(&c, step)?,
                y,
            )
            .sequences(sequences)
            .state_pool(PByN(pool.view_mut()?));
        let z = z.as_ref().map(|z| of_step(z, step)).transpose()?;
        weights.apply(call, z)?.launch(&job.stream).with_context(|| format!("in step {step}"))?;
    }
    Ok(vec![job.output_like("y", &y, "x")?, job.output_like("pool_after", &pool, "pool_before")?])
}

fn of_step<T: Half>(tensor: &Held<T, 4>, step: usize) -> Result<View<'_, T, 3>> {
    let [_, rest @ ..] = tensor.shape;
    Ok(tensor.view()?.narrow(0, step..step + 1)?.reshape(rest)?)
}
