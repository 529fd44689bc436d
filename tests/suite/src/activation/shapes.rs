//! Runs every kernel, on inputs of every layout.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warpweld::internals::tiny;
use warpweld::{Activation, Format, ScaleLayout, View, ViewMut, bf16, f16};
use warpweld_reference::sample;

use super::case::{Case, Gaps, GlobalScales};
use super::values::Values;
use super::{ACTIVATIONS, CLAMPED};
use crate::harness::{Machine, Test};
use crate::quantize::FORMATS;

/// The outputs that have kernels of their own.
const FAST: [Option<Format>; 4] =
    [None, Some(Format::Fp8PerToken), Some(Format::Fp8PerGroup), Some(Format::Nvfp4)];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("activation/random", random),
        Test::alone("activation/real_widths", real_widths),
        Test::alone("activation/packed_rows", packed_rows),
        Test::alone("activation/heads", heads),
        Test::alone("activation/empty", empty),
        Test::alone("activation/in_place", in_place),
    ]
}

fn pick<E: Copy>(rng: &mut Rng, choices: &[E]) -> E {
    choices[rng.usize(..choices.len())]
}

fn random_case(rng: &mut Rng) -> Case {
    let activation = pick(rng, &ACTIVATIONS);
    let format = if rng.bool() { pick(rng, &FAST) } else { Some(pick(rng, &FORMATS)) };
    // Half of the calls are aligned, which the fast kernels need.
    let unit = if rng.bool() { 8 } else { 1 };
    let joined = rng.u8(..4) == 0;
    let width = if joined { 8 * rng.usize(1..20) } else { unit * rng.usize(1..=400 / unit) };
    // The simulator has so few SMs that the longer batches take the kernels for many rows.
    let rows = if rng.u8(..6) == 0 { rng.usize(20..40) } else { rng.usize(1..6) };
    let mut case = Case::new(activation, [rng.usize(1..4), rows, width], format);
    let gaps = |rng: &mut Rng| {
        let [before, after_row, after_entry] = [(); 3].map(|()| unit * pick(rng, &[0, 0, 1, 3]));
        Gaps { before, after_row, after_entry }
    };
    (case.joined, case.gaps, case.seed) = (joined, gaps(rng), rng.u64(..1 << 32));
    if !activation.is_gated() {
        case.bias = rng.bool();
    } else if activation != CLAMPED {
        case.up = rng.bool().then(|| gaps(rng));
        case.gate_factor = rng.bool().then_some(0.3);
    }
    if format.is_none() || rng.u8(..4) == 0 {
        case.plain = Some(gaps(rng).after_row);
    }
    let [entries, rows] = if joined { [1, case.shape[0]] } else { [case.shape[0], case.shape[1]] };
    case.counts = rng.bool().then(|| (0..entries).map(|_| rng.i32(0..=rows as i32)).collect());
    case.sums = format.is_some_and(Format::is_per_token) && rng.u8(..4) == 0;
    if format == Some(Format::Nvfp4) {
        let scales = if rng.bool() { GlobalScales::Given } else { GlobalScales::Computed };
        case.global_scales = scales(pick(rng, &[1, entries, entries * rows]));
        case.layout = pick(rng, &[ScaleLayout::Linear, ScaleLayout::Tiles128x4]);
    }
    case
}

fn random(machine: Machine) -> Result<()> {
    let (devices, mut rng) = (machine.variants()?, Rng::with_seed(machine.seed));
    for _ in 0..if machine.forced_sm80 { 50 } else { 300 } {
        let (case, device) = (random_case(&mut rng), &devices[rng.usize(..devices.len())]);
        // On a GPU, each further type would make the driver compile its kernels a second time.
        match rng.u8(..4) {
            0 if !machine.forced_sm80 => case.check::<f16>(device),
            1 if !machine.forced_sm80 => case.check::<f32>(device),
            _ => case.check::<bf16>(device),
        }?;
    }
    Ok(())
}

/// One row takes the kernels for decoding. The many rows make each thread take several steps.
fn real_widths(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let many = device.info().multiprocessors as usize * 1024 * 16 * machine.scale(4, 1) + 1;
    let widths = [128, 1536, 2880, 4096, 5120, 7168, 14336, 40_000];
    for (index, format) in FAST.into_iter().enumerate() {
        for (activation, width) in ACTIVATIONS.into_iter().cycle().skip(index).zip(widths) {
            Case::new(activation, [1, 1, width], format).check::<bf16>(&device)?;
        }
        for (activation, width) in [(Activation::ReluSquared, 2880), (Activation::SwiGlu, 1536)] {
            Case::new(activation, [1, many.div_ceil(width), width], format)
                .check::<bf16>(&device)?;
        }
    }
    Ok(())
}

/// On a GPU with one SM, these calls take the kernels that pack rows into CTAs in place of tiles.
fn packed_rows(machine: Machine) -> Result<()> {
    let device = tiny(&machine.device(0)?);
    for format in [Format::Fp8PerGroup, Format::Nvfp4] {
        for (activation, shape) in [
            (CLAMPED, [2, 7, 2880]),
            (Activation::GeluTanh, [1, 13, 2880]),
            (Activation::GeluErf, [3, 11, 1040]),
        ] {
            Case::new(activation, shape, Some(format)).check::<bf16>(&device)?;
        }
    }
    Ok(())
}

/// Qwen3-Next's attention gate: each head of the gate follows that head of q, inside the qkv row.
fn heads(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let many = device.info().multiprocessors as usize + 1;
    for format in FAST {
        for (tokens, joined) in [(2, false), (2, true), (many, true)] {
            let gaps = Gaps { before: 128, after_row: 128, after_entry: 512 };
            let contiguous = Case::new(Activation::SigmoidGate, [tokens, 16, 128], format);
            Case { joined, gaps, up: Some(Gaps::default()), ..contiguous }
                .check::<bf16>(&device)?;
        }
    }
    Ok(())
}

fn empty(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    for shape in [[0, 2, 32], [2, 0, 32], [2, 2, 0]] {
        for (format, activation) in FAST.into_iter().zip(ACTIVATIONS) {
            for joined in [false, true] {
                Case { joined, ..Case::new(activation, shape, format) }.check::<bf16>(&device)?;
            }
        }
    }
    Ok(())
}

/// The output is exactly the gate's half of each row.
fn in_place(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    for width in [512, 77] {
        let [gate, up] = [1, 2].map(|seed| sample::activations::<bf16>(seed, width));
        let row = device.upload(&[&gate[..], &up].concat())?;
        let expected = Values { activation: Activation::SwiGlu, gate, up }.computed(&device)?;
        let address = row.view([2 * width])?.address();
        // SAFETY: `row` outlives the call, and the operation lets its output be the gate.
        let (input, output) = unsafe {
            (View::<bf16, 1>::from_raw(address, [2 * width]), ViewMut::from_raw(address, [width]))
        };
        device.activation(Activation::SwiGlu, input).output(output).launch(&stream)?;
        ensure!(row.read(&stream)?[..width] == expected, "a row of {width} differs in place");
    }
    Ok(())
}
