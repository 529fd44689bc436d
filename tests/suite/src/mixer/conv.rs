//! Tests of the causal convolution.

use anyhow::{Context, Error, Result};
use warpweld::{Device, ViewMut, bf16, f16};
use warpweld_reference::mixer::convolve;
use warpweld_reference::{compare, sample};

use crate::harness::{Machine, Test};
use crate::ssd::call::Tables;
use crate::ssd::case::Sequence;
use crate::ssd::shapes::random_skew;
use crate::ssd::support::Half;
use crate::ssd::tensor::Tensor;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/conv/random_calls", random_calls),
        Test::on_each_target("ssd/conv/any_cut", any_cut),
    ]
}

fn random_calls(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    (0..machine.scale(80, 300)).try_for_each(|round| {
        let seed = machine.seed * 1000 + round;
        [random_call::<bf16>, random_call::<f16>][round as usize % 2](&device, seed)
            .with_context(|| format!("seed {seed}"))
    })
}

/// A sequence has the bits of one call, wherever it is cut. The pieces pass the state through a pool whose
/// channels come last in memory.
fn any_cut(machine: Machine) -> Result<()> {
    const TOKENS: usize = 70;
    const CHANNELS: usize = 24;
    let (device, rng) = (machine.device(0)?, &mut fastrand::Rng::with_seed(machine.seed));
    let mut random = |rows: usize| {
        let values = sample::uniform::<bf16>(rng, rows * CHANNELS, [-2.0, 2.0]);
        device.upload(&Vec::from_iter(values.into_iter().map(bf16::from_f32)))
    };
    let (input, weight, bias, stream) = (random(TOKENS)?, random(4)?, random(1)?, device.stream()?);
    let run = |edges: &[usize]| -> Result<Vec<f32>> {
        let mut output = device.zeros::<bf16>(input.len())?;
        let mut pool = device.zeros::<bf16>(3 * CHANNELS)?;
        for piece in edges.windows(2) {
            let from = input.view([TOKENS, CHANNELS])?.narrow(0, piece[0]..piece[1])?;
            let to = output.view_mut([TOKENS, CHANNELS])?.narrow(0, piece[0]..piece[1])?;
            device
                .conv1d(from, weight.view([CHANNELS, 4])?, to)
                .bias(bias.view([CHANNELS])?)
                .state_pool(pool.view_mut([1, 3, CHANNELS])?.transpose(1, 2)?)
                .launch(&stream)?;
        }
        let results = [output.read(&stream)?, pool.read(&stream)?].concat();
        Ok(results.into_iter().map(bf16::to_f32).collect())
    };
    let (pieces, whole) = (run(&[0, 1, 3, 6, 43, 69, TOKENS])?, run(&[0, TOKENS])?);
    compare::same_floats("the output and the state", &pieces, &whole).map_err(Error::msg)
}

/// Whether `found` is within half an ulp of `T`, plus a margin for the sums in `f32`. NaN stands
/// for an element that was not written.
pub fn rounds_to<T: Half>(found: &f32, expected: &f64) -> bool {
    let bound = 0.51 * f64::from(T::epsilon().widen()) * expected.abs() + 2e-6;
    (f64::from(*found) - expected).abs() <= bound || found.is_nan() && expected.is_nan()
}

fn random_call<T: Half>(device: &Device, seed: u64) -> Result<()> {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let (channels, width) =
        ([1, 8, 13, 136, 1040][rng.usize(..5)], [4, 4, 4, 3, 2, 1][rng.usize(..6)]);
    let lengths =
        Vec::from_iter((0..rng.usize(1..6)).map(|_| rng.usize(..70) >> [0, 4][rng.usize(..2)]));
    let (sequences, slots) = Sequence::random(rng, &lengths);
    let (tokens, kept, skew) =
        (lengths.iter().sum::<usize>() + rng.usize(..3), width - 1, random_skew(rng));
    let (with_silu, with_bias, channels_last) = (rng.bool(), rng.bool(), rng.bool());
    let [mut input, weight, bias, before] = [tokens, width, 1, slots * kept]
        .map(|each| sample::uniform::<T>(rng, each * channels, [-2.0, 2.0]));
    if let Some(lone) = input.get_mut(5 * channels) {
        *lone = f32::NAN;
    }
    let strides = if channels_last { [1, channels] } else { [kept, 1] };
    let place = |slot: usize, channel: usize, age: usize| {
        slot * kept * channels + channel * strides[0] + age * strides[1]
    };

    let (mut expected, mut after) = (vec![f64::NAN; input.len()], before.clone());
    for (sequence, channel) in sequences
        .iter()
        .filter(|it| !it.is_padding())
        .flat_map(|it| (0..channels).map(move |channel| (it, channel)))
    {
        let state = (0..kept).map(|age| {
            sequence.source(slots).map_or(0.0, |slot| before[place(slot, channel, age)])
        });
        let inputs = Vec::from_iter(
            state.chain(sequence.tokens.clone().map(|token| input[token * channels + channel])),
        );
        let outputs = convolve(
            &inputs,
            &weight[channel * width..][..width],
            if with_bias { bias[channel] } else { 0.0 },
            with_silu,
        );
        sequence
            .tokens
            .clone()
            .zip(outputs)
            .for_each(|(token, output)| expected[token * channels + channel] = output);
        for (length, slot) in
            sequence.stops(slots).into_iter().filter_map(|(length, slot)| Some((length, slot?)))
        {
            (0..kept).for_each(|age| after[place(slot, channel, age)] = inputs[length + age]);
        }
    }

    let (stream, tables) = (device.stream()?, Tables::new(device, &sequences)?);
    let input = Tensor::<T, 2>::new(device, [tokens, channels], skew, &input)?;
    let (weight, bias) = (
        Tensor::new(device, [channels, width], skew, &weight)?,
        Tensor::new(device, [1, channels], skew, &bias)?,
    );
    let (mut output, pool) = (
        Tensor::blank(device, [tokens, channels], skew)?,
        Tensor::<T, 2>::new(device, [slots, kept * channels], skew, &before)?,
    );
    let (address, [slot_stride, _]) = (pool.view()?.address(), pool.view()?.strides());
    // SAFETY: the view has the pool's own elements in another order, and the pool outlives the
    // call.
    let states = unsafe {
        ViewMut::from_raw_strided(
            address,
            [slots, channels, kept],
            [slot_stride, strides[0], strides[1]],
        )
    };
    let call = device
        .conv1d(input.view()?, weight.view()?, output.view_mut()?)
        .sequences(tables.sequences()?)
        .state_pool(states)
        .silu(with_silu);
    if with_bias { call.bias(bias.view()?.reshape([channels])?) } else { call }.launch(&stream)?;
    compare::all("output", &output.read(&stream)?, &expected, rounds_to::<T>)
        .map_err(Error::msg)?;
    compare::same_floats("pool", &pool.read(&stream)?, &after).map_err(Error::msg)
}
