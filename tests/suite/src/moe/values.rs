//! Values at the edges, and the options that the random calls lack.

use anyhow::{Result, anyhow, ensure};
use warpweld::{E2m1x2, E4m3, EncodeScale, Experts, QuantizedMut, bf16};
use warpweld_reference::activation::Function;
use warpweld_reference::{compare, moe, sample};

use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("moe/edge_values", edge_values),
        Test::on_each_target("moe/gate_logits", gate_logits),
        Test::alone("moe/computed_global_scale", computed_global_scale),
    ]
}

/// Every pair of edge values meets under every pair of edge weights, with a choice passed over after them.
fn edge_values(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let edges = [0.0, -0.0, 1.0, -1e-38, 3e38, -3e38, f32::INFINITY, f32::NAN];
    let tokens = edges.len().pow(2);
    let pair = |index: usize| [edges[index % 8], edges[index / 8 % 8]];
    let weights =
        Vec::from_iter((0..tokens).flat_map(|token| [pair(token)[0], pair(token)[1], f32::NAN]));
    let indices = [0, 1, -1].repeat(tokens);
    for hidden in [64, 67] {
        let outputs = Vec::from_iter(
            (0..2 * hidden).map(|at| bf16::from_f32(pair(at % hidden)[at / hidden])),
        );
        // Only a shared part of -0 shows the sign of a sum that has underflowed.
        let (shape, shared) = ([tokens, hidden], vec![bf16::NEG_ZERO; tokens * hidden]);
        let expected = moe::finalize(&moe::Experts {
            shape,
            outputs: &outputs,
            indices: &indices,
            weights: Some(&weights),
            factor: 1.0,
            shared: Some(&shared),
            gate: None,
        });
        let (outputs, shared) = (device.upload(&outputs)?, device.upload(&shared)?);
        let (indices, weights, mut y) =
            (device.upload(&indices)?, device.upload(&weights)?, device.zeros(shared.len())?);
        let experts = Experts::new(outputs.view([2, hidden])?, indices.view([tokens, 3])?)
            .weights(weights.view([tokens, 3])?)
            .shared(shared.view(shape)?);
        device.moe_finalize(experts).output(y.view_mut(shape)?).launch(&stream)?;
        compare::same_floats("y", &y.read(&stream)?, &expected).map_err(|why| anyhow!(why))?;
    }
    Ok(())
}

/// With no choices and a shared part of ones, the result is the gate's factor itself.
fn gate_logits(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let logits = [0.0, 1.5, -3.25, 40.0, -40.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let shape @ [tokens, hidden] = [logits.len(), 8];
    let (ones, gate) = (device.upload(&[1f32; 64])?, device.upload(&logits.map(bf16::from_f32))?);
    let (no_outputs, mut y) = (device.zeros::<f32>(0)?, device.zeros::<f32>(ones.len())?);
    let experts = Experts::by_token(no_outputs.view([tokens, 0, hidden])?)
        .shared(ones.view(shape)?)
        .shared_gate_logits(gate.view([tokens])?);
    device.moe_finalize(experts).output(y.view_mut(shape)?).launch(&stream)?;
    for (index, found) in y.read(&stream)?.into_iter().enumerate() {
        let exact = Function::Sigmoid.at(logits[index / hidden].into());
        let is_near = (f64::from(found) - exact).abs() <= 1e-6 * exact + 1e-37;
        ensure!(
            is_near || found.is_nan() && exact.is_nan(),
            "element {index} is {found}, not {exact}"
        );
    }
    Ok(())
}

/// The finalize runs twice, first to measure, and gives the bytes of the quantizer on its plain output.
fn computed_global_scale(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let (stream, shape @ [tokens, hidden]) = (device.stream()?, [3, 96]);
    let outputs = device.upload(&sample::activations::<bf16>(1, tokens * 4 * hidden))?;
    let mut y = device.zeros::<bf16>(tokens * hidden)?;
    for global_scales in [1, tokens] {
        let mut quantize = |is_fused: bool| {
            let (mut codes, mut scales) =
                (device.zeros::<E2m1x2>(y.len() / 2)?, device.zeros::<E4m3>(y.len() / 16)?);
            let mut global = device.zeros::<EncodeScale>(global_scales)?;
            let to = QuantizedMut::nvfp4(
                codes.view_mut([tokens, hidden / 2])?,
                scales.view_mut([y.len() / 16])?,
            )
            .compute_global_scale(global.view_mut([global_scales])?);
            if is_fused {
                let experts = Experts::by_token(outputs.view([tokens, 4, hidden])?);
                device
                    .moe_finalize(experts)
                    .output(y.view_mut(shape)?)
                    .quantize(to)
                    .launch(&stream)?;
            } else {
                device.quantize(y.view(shape)?, to).launch(&stream)?;
            }
            anyhow::Ok((codes.read(&stream)?, scales.read(&stream)?, global.read(&stream)?))
        };
        let (fused, separate) = (quantize(true)?, quantize(false)?);
        ensure!(fused == separate, "the bytes differ with {global_scales} global scales");
    }
    Ok(())
}
