//! A norm for each head, whose tensors have one stride for the tokens and another for the heads.

use anyhow::{Result, ensure};
use fastrand::Rng;
use warpweld::internals::tiny;
use warpweld::{Format, bf16};
use warpweld_reference::{fused, sample};

use super::case::{Case, Output, Steps};
use crate::harness::image::Packing;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("norm/heads/random", random),
        Test::alone("norm/heads/q_and_k_in_a_graph", q_and_k_in_a_graph),
    ]
}

/// Draws strides: those of a qkv row, of heads with a gate between them, or of a tensor whose heads come
/// first. A few leave the rows unaligned.
fn strides(rng: &mut Rng, [tokens, heads, d]: [usize; 3]) -> [usize; 2] {
    match rng.u8(..6) {
        0 => [d, tokens * d],
        1 => [2 * heads * d + 8, 2 * d],
        2 => [heads * d + 3, d],
        _ => [(heads + 2) * d, d],
    }
}

fn random(machine: Machine) -> Result<()> {
    let (device, mut rng) = (machine.device(0)?, Rng::with_seed(machine.seed));
    for number in 0..if machine.forced_sm80 { 12 } else { 90 } {
        // The widest heads are few enough to take a cluster each.
        let shape = match number % 15 {
            0 => [2, 2, 2048],
            _ => [rng.usize(1..6), rng.usize(1..10), [64, 128, 128, 256, 80, 36][rng.usize(..6)]],
        };
        let steps =
            [Steps::Rms, Steps::Rms, Steps::Gemma, Steps::Layer, Steps::None][rng.usize(..5)];
        let format = [Format::Fp8PerToken, Format::Fp8PerGroup, Format::Nvfp4][rng.usize(..3)];
        let format = (rng.u8(..3) == 0).then_some(format);
        let output = match rng.u8(..3) {
            0 if format.is_some() => Output::None,
            1 => Output::Strided(strides(&mut rng, shape)),
            _ => Output::InPlace,
        };
        let case = Case {
            strides: strides(&mut rng, shape),
            output,
            residual: rng.u8(..5) == 0,
            packing: if rng.bool() { Packing::Guarded } else { Packing::Exact },
            seed: rng.u32(..).into(),
            ..Case::new(steps, format, shape)
        };
        let device = if rng.bool() { tiny(&device) } else { device.clone() };
        if number % 7 == 0 { case.check::<f32>(&device) } else { case.check::<bf16>(&device) }?;
    }
    Ok(())
}

/// Normalises q in place and k into a tensor of its own, through the typed builders.
fn q_and_k_in_a_graph(machine: Machine) -> Result<()> {
    const SHAPE: [usize; 3] = [3, 8, 128];
    let [tokens, heads, d] = SHAPE;
    let device = machine.device(0)?;
    let (values, gamma) =
        (sample::activations::<bf16>(1, tokens * heads * d), sample::activations(2, d));
    let (mut qkv, weights) = (device.upload(&values)?, device.upload(&gamma)?);
    let (mut keys, stream) = (device.zeros::<bf16>(tokens * 2 * d)?, device.stream()?);
    device.prepare_norm::<bf16>()?;
    let graph = stream.capture(|| {
        let q = qkv.view_mut(SHAPE)?.narrow(1, 0..4)?;
        device.norm_in_place(q).rms_norm(weights.view([d])?, 1e-6).launch(&stream)?;
        let norm =
            device.norm(qkv.view(SHAPE)?.narrow(1, 4..6)?).rms_norm(weights.view([d])?, 1e-6);
        norm.output(keys.view_mut([tokens, 2, d])?).launch(&stream)
    })?;
    // SAFETY: the graph's buffers outlive the reads below, and nothing else uses them.
    unsafe { graph.launch(&stream) }?;

    let (mut expected, mut expected_keys) = (values, Vec::new());
    for token in expected.chunks_mut(heads * d) {
        let normalised = fused::rms_norm(token, &gamma, None, 1e-6);
        token[..4 * d].copy_from_slice(&normalised[..4 * d]);
        expected_keys.extend_from_slice(&normalised[4 * d..6 * d]);
    }
    ensure!(qkv.read(&stream)? == expected, "the qkv rows differ");
    ensure!(keys.read(&stream)? == expected_keys, "the keys differ");
    Ok(())
}
