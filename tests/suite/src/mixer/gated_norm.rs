//! Tests of the gated RMSNorm.

use anyhow::{Context, Error, Result, ensure};
use warpweld::untyped::GatedNormArgs;
use warpweld::{DType, Device, bf16, f16};
use warpweld_reference::mixer::gated_norm;
use warpweld_reference::{compare, sample};

use super::strided::{FLOATS, Strided, random, rounds_to};
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};
use crate::ssd::shapes::random_skew;
use crate::ssd::support::Half;
use crate::ssd::tensor::Tensor;

const EPS: f32 = 1e-3;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/gated_norm/random_calls", random_calls),
        Test::on_each_target("ssd/gated_norm/range", range),
        Test::on_each_target("mixer/gated_norm/heads", heads),
        Test::on_each_target("mixer/gated_norm/same_bits", same_bits),
    ]
}

fn random_calls(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    (0..machine.scale(40, 200)).try_for_each(|round| {
        let seed = machine.seed * 1000 + round;
        [random_call::<bf16>, random_call::<f16>][round as usize % 2](&device, seed)
            .with_context(|| format!("seed {seed}"))
    })
}

/// Some calls stand for two tensor-parallel ranks, each of which has half the channels of a single
/// group.
fn random_call<T: Half>(device: &Device, seed: u64) -> Result<()> {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let (tokens, ranks, skew, gate_last) =
        (rng.usize(1..4), rng.usize(1..3), random_skew(rng), rng.bool());
    let (groups, width) = (
        if ranks > 1 { 1 } else { rng.usize(1..4) },
        ranks * [8, 160, 1032, 5120, 16_384][rng.usize(..5)],
    );
    let (shape @ [_, channels], own) = ([tokens, groups * width], groups * width / ranks);
    let [y, mut z, weight] =
        [tokens, tokens, 1].map(|rows| sample::uniform::<T>(rng, rows * channels, [-3.0, 3.0]));
    z[..2].copy_from_slice(&[-100.0, 100.0]);
    let runs = y.chunks(width).zip(z.chunks(width)).zip(weight.chunks(width).cycle());
    let expected =
        Vec::from_iter(runs.flat_map(|((y, z), weight)| gated_norm(y, z, weight, EPS, gate_last)));

    let (y, z) =
        (Tensor::<T, 2>::new(device, shape, skew, &y)?, Tensor::new(device, shape, skew, &z)?);
    let (weight, mut output) =
        (Tensor::new(device, [1, channels], skew, &weight)?, Tensor::blank(device, shape, skew)?);
    let (stream, part) = (device.stream()?, |rank: usize| rank * own..(rank + 1) * own);
    let start = |rank| -> Result<_> {
        let call =
            device.gated_norm(y.view()?.narrow(1, part(rank))?, z.view()?.narrow(1, part(rank))?);
        Ok(call.groups(groups).gate_last(gate_last))
    };
    let (mut totals, mut sums) =
        (vec![0.0; tokens * groups], device.zeros::<f32>(tokens * groups)?);
    for rank in 0..ranks {
        start(rank)?.give_sums(sums.view_mut([tokens, groups])?).launch(&stream)?;
        totals.iter_mut().zip(sums.read(&stream)?).for_each(|(total, sum)| *total += sum);
    }
    sums.write(&stream, &totals)?;
    for rank in 0..ranks {
        let weight = weight.view()?.reshape([channels])?.narrow(0, part(rank))?;
        let call =
            start(rank)?.rms_norm(weight, EPS).output(output.view_mut()?.narrow(1, part(rank))?);
        if ranks > 1 { call.take_sums(sums.view([tokens, groups])?, width) } else { call }
            .launch(&stream)?;
    }
    compare::all("output", &output.read(&stream)?, &expected, rounds_to(T::DTYPE))
        .map_err(Error::msg)
}

/// A group whose squares overflow or underflow `f32` is rescaled, and comes out right. Sums from
/// other ranks cannot be computed again, so with `take_sums` such a group is NaN.
fn range(machine: Machine) -> Result<()> {
    let (device, skew) = (machine.device(0)?, Misalignment::default());
    let stream = device.stream()?;
    for (width, gate_last) in [(64, false), (64, true), (4096, false)] {
        let row = |lone: f32, rest: f32| {
            (0..width).map(move |at| bf16::from_f32(if at == 5 { lone } else { rest }).to_f32())
        };
        let rows = [(2e19, 1.0), (1.0, 2.0), (-3e37, 1e37), (3e-22, 1e-23), (f32::INFINITY, 1.0)];
        let y = Vec::from_iter(rows.into_iter().flat_map(|(lone, rest)| row(lone, rest)));
        let (z, ones, shape) = (vec![2.0; width], vec![1.0; width], [rows.len(), width]);
        let mut expected =
            Vec::from_iter(y.chunks(width).flat_map(|y| gated_norm(y, &z, &ones, 0.0, gate_last)));
        expected[4 * width..].fill(f64::NAN);

        let y = Tensor::<bf16, 2>::new(&device, shape, skew, &y)?;
        let z = Tensor::new(&device, shape, skew, &z.repeat(rows.len()))?;
        let weight = Tensor::<bf16, 1>::new(&device, [width], skew, &ones)?;
        let (mut output, mut sums) =
            (Tensor::blank(&device, shape, skew)?, device.zeros(rows.len())?);
        let start = || -> Result<_> {
            Ok(device
                .gated_norm(y.view()?, z.view()?)
                .gate_last(gate_last)
                .rms_norm(weight.view()?, 0.0))
        };
        start()?
            .give_sums(sums.view_mut([rows.len(), 1])?)
            .output(output.view_mut()?)
            .launch(&stream)?;
        compare::all("output", &output.read(&stream)?, &expected, rounds_to(DType::Bf16))
            .map_err(Error::msg)?;
        start()?
            .take_sums(sums.view([rows.len(), 1])?, width)
            .output(output.view_mut()?)
            .launch(&stream)?;
        for (index, row) in output.read(&stream)?.chunks(width).enumerate() {
            ensure!(row.iter().all(|it| it.is_nan() == (index != 1)), "row {index} is {row:?}");
        }
    }
    Ok(())
}

/// Heads with any strides, in any types, with weights for the row or for one head.
fn heads(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    (0..machine.scale(60, 200)).try_for_each(|round| {
        let seed = machine.seed * 1000 + round;
        random_heads(&device, &mut fastrand::Rng::with_seed(seed))
            .with_context(|| format!("seed {seed}"))
    })
}

fn random_heads(device: &Device, rng: &mut fastrand::Rng) -> Result<()> {
    let width = [8, 24, 128, 128, 256, 264, 1032, 9000][rng.usize(..8)];
    let shape @ [tokens, heads, _] = [rng.usize(..4), rng.usize(1..3 + 2400 / (width + 64)), width];
    let ([dtype, weight_type], gate_last) = ([(); 2].map(|()| FLOATS[rng.usize(..3)]), rng.bool());
    let [mut y, z] = [(); 2].map(|()| random(rng, dtype, tokens * heads * width, 3.0));
    // One head must be rescaled, or in `f16` is NaN, and its neighbours in the CTA must not notice.
    if let Some(lone) = y.get_mut(width) {
        *lone = if dtype == DType::F16 { f32::NAN } else { 2f32.powi(70) };
    }
    let weights = if rng.bool() { width } else { heads * width };
    let weight = random(rng, weight_type, weights, 3.0);
    let runs = y.chunks(width).zip(z.chunks(width)).zip(weight.chunks(width).cycle());
    let expected =
        Vec::from_iter(runs.flat_map(|((y, z), weight)| gated_norm(y, z, weight, EPS, gate_last)));

    let skew = random_skew(rng);
    let mut upload = |values: &[f32]| {
        let order = [[0, 1, 2], [1, 0, 2]][rng.usize(..2)];
        let skew = Misalignment { padding: skew.padding + 8 * rng.usize(..2), ..skew };
        Strided::new(device, (dtype, &shape), (&order, skew), values)
    };
    let (y, z, mut output) = (upload(&y)?, upload(&z)?, upload(&z)?);
    let weight = Strided::row_major(device, (weight_type, &[weights]), skew, &weight)?;
    let (stream, mut args) = (device.stream()?, GatedNormArgs::new(y.tensor()?, z.tensor()?));
    (args.gamma, args.eps, args.gate_last) = (Some(weight.tensor()?), EPS, gate_last);
    args.output = Some(output.tensor_mut()?);
    args.launch(device, &stream)?;
    compare::all("output", &output.read(&stream)?, &expected, rounds_to(dtype)).map_err(Error::msg)
}

/// A group's sum has the same bits in every kernel. Weights of `f32` select another kernel for a wide group,
/// and so do zeros that pad a narrow group to a wide one.
fn same_bits(machine: Machine) -> Result<()> {
    let (device, rng) = (machine.device(0)?, &mut fastrand::Rng::with_seed(machine.seed));
    device.prepare_mixer::<bf16>()?;
    let (stream, skew, heads) = (device.stream()?, Misalignment::default(), 12);
    for (width, padded) in [(24, 512), (128, 512), (256, 512), (1032, 1032)] {
        let mut y = random(rng, DType::Bf16, heads * padded, 3.0);
        y.chunks_mut(padded).for_each(|head| head[width..].fill(0.0));
        let y = Tensor::<bf16, 3>::new(&device, [1, heads, padded], skew, &y)?;
        let mut output = Tensor::blank(&device, [1, heads, width], skew)?;
        let (weight, narrow) =
            (device.upload(&vec![1.0f32; width])?, y.view()?.narrow(2, 0..width)?);
        let (mut plain, mut other) = (device.zeros::<f32>(heads)?, device.zeros::<f32>(heads)?);
        let whole = y.view()?;
        let graph = stream.capture(|| {
            device
                .gated_norm_heads(whole, whole)
                .give_sums(plain.view_mut([1, heads])?)
                .launch(&stream)
        })?;
        // SAFETY: every buffer that the graph uses is still alive.
        unsafe { graph.launch(&stream) }?;
        device
            .gated_norm_heads(narrow, narrow)
            .rms_norm_f32(weight.view([width])?, EPS)
            .output(output.view_mut()?)
            .give_sums(other.view_mut([1, heads])?)
            .launch(&stream)?;
        compare::same_floats("sums", &other.read(&stream)?, &plain.read(&stream)?)
            .map_err(Error::msg)?;
    }
    Ok(())
}
